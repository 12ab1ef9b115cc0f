# The claim `models` holds a repository with a folder `ctr`. Callers name a model by its folder.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: ctr
spec:
  predictor:
    model:
      runtime: freshrank
      modelFormat: {name: onnx}
      protocolVersion: v2
      storageUri: pvc://models/
