"""The errors that pydantic-ai sees when a route does not serve."""

from pydantic_ai.exceptions import ModelAPIError, ModelContextWindowExceededError, ModelHTTPError

from routefit_core import Attempt, Failed
from routefit_core.fallback.outcomes import explain


class RouteSkipped(ModelContextWindowExceededError):
    """The conversation is too long for a model, by that model's own earlier calls or by its spoilt answer."""


class RouteUnfit(ModelAPIError):
    """A model was passed over, for a reason that calls for no compaction."""


def error_for(attempt: Attempt, model_name: str) -> Exception:
    """A model's own error where it has one. Whatever compaction can cure is the framework's overflow error."""
    if not (isinstance(attempt, Failed) and isinstance(error := attempt.error, Exception)):
        return (RouteSkipped if attempt.needs_compaction else RouteUnfit)(model_name, explain(attempt))
    if (
        not attempt.needs_compaction
        or not isinstance(error, ModelAPIError)
        or isinstance(error, ModelContextWindowExceededError)
    ):
        return error
    overflow: Exception = ModelContextWindowExceededError(model_name, error.message, body=error.body)
    if isinstance(error, ModelHTTPError):
        overflow = ModelHTTPError.for_category(
            ModelContextWindowExceededError,
            status_code=error.status_code,
            model_name=model_name,
            body=error.body,
            headers=error.headers,
        )
    overflow.__cause__ = error
    return overflow
