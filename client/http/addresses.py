"""Parses the IP addresses and host names that requests carry."""

import ipaddress
import urllib.parse


def parse_ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return the address, or None if the text is not one. An IPv4-mapped address gives the IPv4 one."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    """Return whether a name or an address is loopback, without a DNS lookup."""
    address = parse_ip(host)
    return address.is_loopback if address else host == "localhost"


def host_name(authority: str) -> str:
    """Return the host of `host:port` in lower case, without brackets or a final dot; "" if malformed."""
    try:
        parts = urllib.parse.urlsplit(f"//{authority}")
    except ValueError:
        return ""
    is_plain = parts.netloc == authority and parts.username is None
    return (parts.hostname or "").removesuffix(".") if is_plain else ""
