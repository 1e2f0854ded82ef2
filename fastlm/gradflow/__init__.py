"""How far back through time a recurrent layer carries its gradient."""

from fastlm.gradflow.measure import GradientFlow, gradient_flow

__all__ = ["GradientFlow", "gradient_flow"]
