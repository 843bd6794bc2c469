"""Which of the Hub's failures are worth waiting out, and how the others are put to the user."""

import re
import time
from collections.abc import Sequence

from hotcold.errors import Error, ReadError
from hotcold.progress import say

# In seconds before each further try, unless the Hub names a time.
LISTING_PAUSES = (1, 2, 4)
DOWNLOAD_PAUSES = (0, 1, 2, 4, 8, 15, 30, 60)
_LONGEST_PAUSE = 310  # the Hub counts requests over five minutes
PASSING = (408, 429, 500, 502, 503, 504)  # statuses that are worth asking again


class RevisionGone(ReadError):
    """A branch, tag or commit that the repository does not have."""


class Patience:
    def __init__(self, pauses: Sequence[float]) -> None:
        self._pauses = list(pauses)

    def wait_or_raise(self, error: Exception) -> None:
        from huggingface_hub import errors

        if not self._pauses or isinstance(error, Error | errors.OfflineModeIsEnabled):
            raise error
        pause = self._pauses.pop(0)
        if isinstance(error, errors.HfHubHTTPError):
            status, headers = error.response.status_code, error.response.headers
            # The second is as in `"resolvers";r=0;t=143`, where no request remains for t seconds.
            asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""), re.ASCII) or re.search(
                r"r=0;\s*t=(\d+)", headers.get("RateLimit", ""), re.ASCII
            )
            pause = int(asked[1]) if asked else max(pause, 1)
            if status not in PASSING or pause > _LONGEST_PAUSE:
                raise error
            say(f"The Hub answered with HTTP {status}; trying again in {pause} s.")
        time.sleep(pause)


def explain(error: Exception, repo: str, revision: str | None) -> Error:
    from huggingface_hub import constants, errors

    login = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case Error():
            return error
        case errors.GatedRepoError():
            page = f"{constants.ENDPOINT}/{repo}"
            return ReadError(f"{repo} is gated: ask for access at {page}, then {login}")
        case errors.RepositoryNotFoundError():
            return ReadError(
                f"{repo} is neither a path nor a model on the Hugging Face Hub: "
                f"check the spelling or, if it is private, {login}"
            )
        case errors.RevisionNotFoundError():
            return RevisionGone(f"{repo} has no revision {revision!r}")
        case errors.HfHubHTTPError():
            answer = f"the Hub answered with HTTP {error.response.status_code}"
            if reason := " ".join((error.server_message or "").split()):
                answer += f": {reason[:300]}"
            return ReadError(f"cannot download {repo}: {answer}")
        case errors.OfflineModeIsEnabled():
            return ReadError(f"{repo} is not fully cached, and HF_HUB_OFFLINE forbids downloads")
    detail = " ".join(str(error).split()) or type(error).__name__
    return ReadError(
        f"{repo} is not fully cached and cannot be downloaded: check the network ({detail})"
    )
