"""API keys: which server a client sends a key to, and when a server requires one.

Keys are read from the environment, because every user of a machine can read command lines.
"""

from __future__ import annotations

import ipaddress
import os
import re

from websockets.exceptions import InvalidURI
from websockets.uri import parse_uri

from scenes.common.errors import UserError, require

CLIENT_KEYS_VARIABLE = "NAVWAM_API_KEYS"  # whitespace-separated ws://host:port=KEY entries
SERVER_KEY_VARIABLE = "NAVWAM_API_KEY"  # the key that a server requires
_KEY_PATTERN = re.compile(r"[!-~]+")


def format_authorization(key: str) -> str:
    return f"Api-Key {key}"


def parse_origin(url: str) -> str:
    """Return the scheme, host and port of `url`, normalised for string comparison."""
    try:
        uri = parse_uri(url)
    except (InvalidURI, ValueError) as error:
        raise UserError(f"{url} is not of the form ws://host:port ({error}).") from error
    require(not uri.user_info, f"Give the key in ${CLIENT_KEYS_VARIABLE}, not in the URL.")
    host = f"[{uri.host}]" if ":" in uri.host else uri.host
    return f"{'wss' if uri.secure else 'ws'}://{host}:{uri.port}"


def get_authorization_headers(url: str) -> dict[str, str]:
    """Return the header with the key configured for the origin of `url`, or no header."""
    keys: dict[str, str] = {}
    for entry_number, entry in enumerate(os.environ.get(CLIENT_KEYS_VARIABLE, "").split(), 1):
        # Messages give the entry's number and never its text, which may be a key.
        subject = f"Entry {entry_number} of ${CLIENT_KEYS_VARIABLE}"
        malformed_message = f"{subject} is not ws://host:port=KEY. Separate entries with spaces."
        server_url, _, key = entry.partition("=")
        require(_KEY_PATTERN.fullmatch(key), malformed_message)
        try:
            origin = parse_origin(server_url)
        except UserError:
            raise UserError(malformed_message) from None
        require(keys.setdefault(origin, key) == key, f"{subject} repeats {origin}. Keep one key.")
    key = keys.get(parse_origin(url), "")
    return {"Authorization": format_authorization(key)} if key else {}


def is_loopback(host: str) -> bool:
    """Return whether `host` is loopback. No DNS name but localhost is, however it resolves."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_server_key(host: str, key: str | None, allow_unauthenticated: bool) -> None:
    """Raise UserError if `key` is malformed, or `host` is unintentionally open without one."""
    require(
        not key or _KEY_PATTERN.fullmatch(key),
        f"${SERVER_KEY_VARIABLE} contains whitespace or non-ASCII characters. Remove them.",
    )
    require(
        key or allow_unauthenticated or is_loopback(host),
        f"--host '{host}' is not a loopback address, so any machine could query the agent. Set "
        f"${SERVER_KEY_VARIABLE}, or pass --allow-unauthenticated.",
    )
