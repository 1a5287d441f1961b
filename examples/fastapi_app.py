"""A FastAPI application with one global client, which is open for as long as it serves.

python -m server_stub 127.0.0.1:7400
uvicorn --app-dir examples fastapi_app:app
"""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

import pipeclient

backend = pipeclient.aio.Client(os.environ.get("BACKEND", "127.0.0.1:7400"), timeout=10)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with backend:
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/echo/{word}")
async def echo(word: str) -> dict[str, str]:
    reply = await backend.call(word.encode(), idempotent=True)
    return {"echo": reply.body.decode()}


@app.exception_handler(pipeclient.PipeError)
async def handle_backend_error(request: Request, error: pipeclient.PipeError) -> JSONResponse:
    logging.getLogger(__name__).warning("the backend failed: %s", error)
    status = 504 if isinstance(error, TimeoutError) else 502
    return JSONResponse({"error": "the backend failed"}, status)
