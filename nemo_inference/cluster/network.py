"""Which machine this is, and by which address and interface the other ranks reach it."""

import fcntl
import ipaddress
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def machine() -> str:
    """Processes with equal values share their loopback and their process ids."""
    with suppress(OSError):
        namespaces = [os.readlink(f"/proc/self/ns/{name}") for name in ("pid", "net")]
        return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text().strip(), *namespaces])
    return socket.gethostname()


def outward_address(host: str) -> str | None:
    """`host` as an address that other machines can use. Debian gives a machine's own name a loopback address."""
    with suppress(OSError):
        address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
        return None if ipaddress.ip_address(address).is_loopback else address
    return None


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def address_towards(leader: str) -> str:
    """This machine's address on its route to `leader`."""
    with socket.socket(family(leader), socket.SOCK_DGRAM) as probe:
        probe.connect((leader, 9))  # only chooses a route; nothing is sent
        return str(probe.getsockname()[0])


def choose_interfaces(leader: str) -> None:
    """Gloo would take the address of the host's name, which may be loopback or may be public."""
    if leader == LOOPBACK:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, socket.if_indextoname(1))
        return
    address = address_towards(leader)
    with socket.socket(family(leader), socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
