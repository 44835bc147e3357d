"""A FastAPI application that answers as the demo's counter does. It runs in a sandbox, under uvicorn."""

from pathlib import Path

from fastapi import FastAPI
from pydantic import BaseModel


class Count(BaseModel):
    actor: str
    count: int


app = FastAPI()
app.state.count = 0


@app.get("/healthz")
async def health() -> dict[str, bool]:
    return {"ok": True}


@app.get("/")
async def count_one() -> Count:
    app.state.count += 1
    return Count(actor=Path("/run/berth/actor").read_text().strip(), count=app.state.count)
