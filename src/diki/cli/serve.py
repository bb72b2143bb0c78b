"""The `diki serve` command."""

import ipaddress
import logging
import math
import os
import socket
import sys
from contextlib import nullcontext
from typing import Annotated

from typer import Option

from diki.cli import options
from diki.defaults import QUOTA_GB
from diki.errors import DikiError, UsageError, needs_extra

TOKEN_VARIABLE = "DIKI_TOKEN"


def serve(
    bank: options.BankOrFile,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    teach: Annotated[
        bool, Option("--teach", help="Teach and correct the bank in a browser. It may be new.")
    ] = False,
    quota: Annotated[
        float | None,
        Option(metavar="GB", help=f"With --teach, the room for uploads. [default: {QUOTA_GB:g}]"),
    ] = None,
    backbone: options.BackboneName = None,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
) -> None:
    """Answer over HTTP, with a page to try it on. Set DIKI_TOKEN to require a bearer token."""
    if not teach and (quota is not None or backbone is not None):
        raise UsageError("--quota and --backbone are for a server that teaches. Add --teach.")
    if quota is not None and not 0 <= quota < math.inf:
        raise UsageError(f"The quota must be 0 GB or more, not {quota}.")
    token = os.environ.get(TOKEN_VARIABLE) or None
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        check_exposure(address, token, teach=teach)
        with needs_extra("serve"):
            import python_multipart  # noqa: F401 (FastAPI needs it for uploads)
            import uvicorn

            from diki.serve.app import create_app
            from diki.serve.limits import SHUTDOWN_SECONDS
        from diki.backbone.hardware import Hardware
        from diki.bank import Bank, bank_at
        from diki.serve.teach.workspace import Workspace
        from diki.store.lone import folder_or_file

        if teach:
            hardware = Hardware.choose(device, precision, batch_size)
            opened = bank_at(folder_or_file(bank), backbone, hardware, create=True)
        else:
            opened = Bank.open(bank, device=device, precision=precision, batch_size=batch_size)
        room = QUOTA_GB if quota is None else quota
        with Workspace(opened, room).running() if teach else nullcontext() as workspace:
            app = create_app(opened, token, workspace)
            url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            print(f"Serving {bank} on {opened.device} at {url}", file=sys.stderr, flush=True)
            config = uvicorn.Config(
                app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS
            )
            uvicorn.Server(config).run(sockets=[listener])


def check_exposure(address: str, token: str | None, *, teach: bool) -> None:
    if token or ipaddress.ip_address(address).is_loopback:
        return
    if teach:
        raise UsageError(
            f"Anyone who can reach {address} could change the bank and see its pictures. Set "
            f"{TOKEN_VARIABLE} to a long secret, or leave --host out."
        )
    logging.getLogger("diki").warning(
        "Listening on %s without a token, so anyone who can reach it can use it. Set %s.",
        address,
        TOKEN_VARIABLE,
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise DikiError(
            f"Cannot listen on {host} port {port} ({error.strerror}). "
            "Give another --host or --port."
        ) from error
