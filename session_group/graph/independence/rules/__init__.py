"""The table of operators known to treat rows apart. One that is missing from it is taken to mix them.

A rule gives the shapes of a node's outputs, or raises `UnprovenError`. It must refuse to work along the candidate
axis. The walk checks what is common to all operators, such as that a result has exactly one candidate axis.
"""

from session_group.graph.independence.rules import elementwise, indexing, layers, layout
from session_group.graph.independence.values import Rule

RULES: dict[str, Rule] = elementwise.RULES | indexing.RULES | layers.RULES | layout.RULES
