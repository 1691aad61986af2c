"""The service, put together. It keeps nothing in memory that another process behind a load balancer would need."""

from contextlib import suppress
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from cat2real.errors import UserError
from cat2real.recognition.recognizer import Recognizer
from cat2real.service.api import api_routes
from cat2real.service.auditing import audit_routes
from cat2real.service.decisions import decision_routes
from cat2real.service.guard import FORM_LIMITS, Guard
from cat2real.service.labels import Conflict, Missing, delete_removed
from cat2real.service.live import Batcher, Live
from cat2real.service.naming import Namer
from cat2real.service.photos import photo_routes
from cat2real.service.searching import search_routes

PAGE = Path(__file__).with_name("page")
STATUSES = {Conflict: 409, Missing: 404, UserError: 422, OSError: 500}


def make_app(recognizer: Recognizer, data: Path, token: str | None) -> FastAPI:
    # FastAPI's pages of docs load from the network.
    app = FastAPI(title="cat2real", version="1", docs_url=None, redoc_url=None, form_limits=FORM_LIMITS)
    app.add_middleware(Guard, token=token)
    app.add_exception_handler(UserError, refuse)
    app.add_exception_handler(OSError, refuse)  # such as a data folder that is full, or cannot be written
    batcher = Batcher(Live(recognizer))
    app.include_router(api_routes(batcher))
    app.include_router(audit_routes(namer := Namer(data, batcher)))
    for routes in (photo_routes, decision_routes, search_routes):
        app.include_router(routes(namer), include_in_schema=False)
    with suppress(UserError, OSError):  # /predict needs no folder that can be written
        delete_removed(data)
    app.add_api_route("/", lambda: FileResponse(PAGE / "index.html"), include_in_schema=False)
    app.mount("/page", StaticFiles(directory=PAGE))
    return app


def refuse(_: Request, error: Exception) -> JSONResponse:
    status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error).encode(errors="replace").decode()}, status)
