"""Parsing the IP addresses and host names that requests carry."""

import ipaddress
import urllib.parse


def parse_ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """The address, or None for anything else. An IPv4-mapped address gives the IPv4 one."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    """Whether a name or an address means this machine, without asking DNS."""
    address = parse_ip(host)
    return address.is_loopback if address else host == "localhost"


def host_name(authority: str) -> str:
    """The host of `host:port`, in lower case and without brackets or a final dot. It is empty if malformed."""
    try:
        parts = urllib.parse.urlsplit(f"//{authority}")
    except ValueError:
        return ""
    is_plain = parts.netloc == authority and parts.username is None
    return (parts.hostname or "").removesuffix(".") if is_plain else ""
