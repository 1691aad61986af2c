"""recognize.py serve."""

import os
import socket
from pathlib import Path

from cat2real.commands.console import return_freed_memory, use_one_heap
from cat2real.commands.flags import Flags
from cat2real.commands.indexing import open_recognizer
from cat2real.data.catalogs import data_folder
from cat2real.errors import UserError, import_extra
from cat2real.feedback import note


def serve(flags: Flags) -> None:
    use_one_heap()
    uvicorn = import_extra("uvicorn", "serve")
    for module in ("fastapi", "python_multipart"):
        import_extra(module, "serve")
    from cat2real.service.app import make_app
    from cat2real.service.guard import is_loopback
    from cat2real.service.review_queue import queue_predictions

    token = flags.token or os.environ.get("CAT2REAL_TOKEN")
    if not (token or is_loopback(flags.host)):
        raise UserError(
            f"other machines can reach {flags.host}, so it needs a token: set CAT2REAL_TOKEN, or pass --token"
        )
    recognizer = open_recognizer(flags)
    return_freed_memory()
    data = flags.data or Path(recognizer.metadata["data"])
    if flags.data and str(data_folder(data).resolve()) != recognizer.metadata["root"]:
        note(f"labels go to {data}, and `index` reads them only when it is given that folder with --data")
    if flags.queue:
        note(f"{queue_predictions(data, flags.queue)} crops were added to the review queue")
    if recognizer.warning:
        note(recognizer.warning)
    is_v6 = ":" in flags.host
    try:
        listener = socket.create_server((flags.host, flags.port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
    except OSError as error:
        raise UserError(
            f"cannot listen on {flags.host}, port {flags.port} ({error.strerror}): choose another --port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"http://{f'[{flags.host}]' if is_v6 else flags.host}:{listener.getsockname()[1]}", flush=True)
    config = uvicorn.Config(make_app(recognizer, data, token), log_level="warning", timeout_graceful_shutdown=10)
    uvicorn.Server(config).run(sockets=[listener])
