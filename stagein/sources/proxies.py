"""Which proxy the environment names for a host."""

import ipaddress
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies_environment

from stagein.errors import UsageError


def proxy_for(scheme: str, host: str, port: int) -> SplitResult | None:
    proxies = getproxies_environment()
    named = proxies.get(scheme) or proxies.get("all")
    exceptions = proxies.get("no", "").lower().replace(",", " ").split()
    if not named or any(_covers(entry, host, port) for entry in exceptions):
        return None
    try:
        proxy = urlsplit(named if "://" in named else f"http://{named}")
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
            return proxy
    except ValueError:
        pass
    raise UsageError(
        f"The proxy for {scheme}:// URLs is not of the form http://HOST:PORT. "
        f"Correct {scheme}_proxy or all_proxy, or add {host} to no_proxy."
    )


def _covers(entry: str, host: str, port: int) -> bool:
    """An entry of no_proxy is `*`, a domain with or without a port, an address or a network."""
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.removesuffix(f":{port}").lstrip("*.")
        return entry == "*" or host == domain or host.endswith(f".{domain}")
