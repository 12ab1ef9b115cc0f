"""The dense kernel, which runs chains of layers. Only a model with INT8 layers imports it."""
