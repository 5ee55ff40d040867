"""Stop a setup.py from passing on a published wheel that doesn't fit this machine.

flash-attn, mamba-ssm and their kin first try to download a wheel of their own, and compile only if
there is none. So an unfit wheel is reported as missing. One that fits still saves the build.
"""

from __future__ import annotations

import email
import http
import os
import shutil
import urllib.error
import urllib.parse
import urllib.request
import urllib.response
from typing import Any

from packaging.utils import canonicalize_name

from .._binary import verdict
from .._binary.artifact import find_artifact
from .._binary.loader import Loader
from .._build.context import BuildContext, current_context
from .._cache.permissions import private_directory
from .._errors import BuildError
from .._files import make_directory
from .install_archs import Coverage, wanted_in_build


def check_downloads(distribution: str) -> None:
    """Have `urllib` answer "not found" for a wheel of this distribution that doesn't fit."""
    original = urllib.request.OpenerDirector.open

    def open_and_check(opener: Any, fullurl: Any, *args: Any, **kwargs: Any) -> Any:
        response = original(opener, fullurl, *args, **kwargs)
        url = getattr(fullurl, "full_url", fullurl)
        name = os.path.basename(urllib.parse.unquote(urllib.parse.urlsplit(url).path))
        if not name.endswith(".whl"):
            return response
        path = os.path.join(make_directory(private_directory()), name)
        with response, open(path, "wb") as file:
            shutil.copyfileobj(response, file)
        context = current_context(quiet=True, for_a_build=True)
        why = why_unfit(path, distribution, context)
        if why:
            context.reporter.notice(
                f"building {distribution} from source, as the wheel that its setup.py downloads "
                f"doesn't fit: {why}"
            )
            raise urllib.error.HTTPError(
                url, http.HTTPStatus.NOT_FOUND, why, response.headers, None
            )
        download = open(path, "rb")  # noqa: SIM115 (the caller closes it)
        return urllib.response.addinfourl(download, response.headers, response.url, response.status)

    urllib.request.OpenerDirector.open = open_and_check  # type: ignore[method-assign,assignment]


def why_unfit(wheel: str, distribution: str, context: BuildContext) -> str:
    """Say why a wheel of this distribution can't be used here. Return "" for any other file."""
    try:
        artifact = find_artifact(wheel)
    except BuildError:  # it has no library, or it is only part of a wheel
        return ""
    name = email.message_from_string(artifact.metadata).get("Name", "")
    if canonicalize_name(name) != canonicalize_name(distribution):
        return ""
    torch = context.framework
    for problem in verdict.load_problems(artifact, torch, Loader(context.environment, torch)):
        if "libcuda.so" not in problem.summary:  # a machine that only builds has no driver
            return problem.summary
    gaps = Coverage(artifact.libraries, False, wanted_in_build(context), context).gaps()
    return next((gap.problem.summary for gap in gaps if gap.is_error), "")
