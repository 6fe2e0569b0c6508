"""Derivatives, as calls to our other operators. So they can be differentiated in turn."""

from . import _bags, _expression, _extremes, _reads, _segments
from ._base import Derivative, derivative, derivative_class
from ._statistics import OnTensors
