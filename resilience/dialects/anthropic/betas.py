"""The beta features that a Messages request asks for."""

import re
from collections.abc import Mapping

from resilience.dialects.payloads import Json


def betas_in(body: Json, headers: Mapping[str, str]) -> list[str]:
    """Those in the header, and in the body, where Bedrock keeps them. Each is named once."""
    listed = body.get("anthropic_beta")
    named = (
        *headers.get("anthropic-beta", "").split(","),
        *(listed if isinstance(listed, list) else ()),
    )
    return list(dict.fromkeys(filter(None, (b.strip() for b in named if isinstance(b, str)))))


def fits_a_header(beta: str) -> bool:
    return re.fullmatch(r"[\w.-]+", beta, re.ASCII) is not None
