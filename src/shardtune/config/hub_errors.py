"""Why the hub did not give a file, in words that complete a sentence that begins with the model's name."""

import errno
from collections.abc import Iterator

from huggingface_hub import constants, errors

from shardtune.errors import UserError

# What a request can raise. The HTTP library's own errors are no `OSError`, and its name differs between releases.
REQUEST_ERRORS: tuple[type[Exception], ...] = (OSError, errors.HTTPError)
_KEPT = "Files that are complete stay in the cache"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def hub_answer(error: Exception) -> errors.HfHubHTTPError | None:
    """Return the hub's own error behind `error`. Its client reports most of them as a file that is not cached."""
    return next((cause for cause in _chain(error) if isinstance(cause, errors.HfHubHTTPError)), None)


def download_error(error: Exception, what: str) -> UserError:
    """Return the error for a failed download of `what`, such as "config.json"."""
    if answer := hub_answer(error):
        return UserError(_explain_answer(answer, what))
    *_, cause = _chain(error)
    if isinstance(error, errors.HFValidationError):
        return UserError("no folder or hub model has this name")
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else str(cause) or type(cause).__name__
        return UserError(
            f"it is not a folder, the cache lacks {what}, and the hub cannot be reached ({reason}). "
            "Check the name, or run `shardtune fetch` where there is a network"
        )
    if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return UserError(f"{what} cannot be written to {constants.HF_HUB_CACHE} ({cause}). HF_HUB_CACHE moves it")
    return UserError(f"the download of {what} kept breaking off ({cause}). Run the command again. {_KEPT}")


def _explain_answer(answer: errors.HfHubHTTPError, what: str) -> str:
    if isinstance(answer, errors.GatedRepoError):
        return "it is gated. Accept its terms on its hub page, then run `hf auth login` or set HF_TOKEN"
    if isinstance(answer, errors.RevisionNotFoundError):
        return "it has no such --revision"
    if isinstance(answer, errors.RepositoryNotFoundError):
        return "no folder or hub model has this name. For a private model, run `hf auth login`"
    status = answer.response.status_code
    if status == 401:
        advice = "The token is not valid: run `hf auth login`, or correct HF_TOKEN"
    elif status == 403:
        advice = "Access is forbidden: give the token the right to read this model, or check your proxy"
    elif status == 429:
        advice = f"Its rate limit was reached: wait a few minutes, or run `hf auth login` for a higher one. {_KEPT}"
    elif status >= 500:
        advice = f"The fault is the hub's: try again later. {_KEPT}"
    else:
        advice = "Check the name and --revision"
    said = f" ({answer.server_message})" if answer.server_message else ""
    return f"the hub answered the request for {what} with HTTP {status}{said}. {advice}"
