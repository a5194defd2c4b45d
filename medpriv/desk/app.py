"""The desk's pages. They are made one at a time, since the record serves one thread."""

import getpass
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from medpriv.desk.guard import guard
from medpriv.site.history import SPENT, as_rows, history
from medpriv.site.inbox import Inbox, Item, State
from medpriv.site.quote import expiry, in_utc, stated
from medpriv.site.roll import Patient, find_patient, patients
from medpriv.site.watching import Activity
from medpriv.site.withdrawal import study_of, withdraw
from medpriv.support.errors import MedprivError
from medpriv.support.names import identity, printable
from medpriv.volumes.table import table_bytes

_ROWS = 50


@dataclass
class Desk:
    """Shows an inbox and its site's record, and passes on what the operator decides."""

    inbox: Inbox
    token: str
    #: Fills in the forms. It is whoever last decided something here.
    operator: str = ""

    def app(self) -> Starlette:
        routes = [
            Route("/", self.requests),
            Route("/request", self.request),
            Route("/request", self.decide, methods=["POST"]),
            Route("/reply", self.reply),
            Route("/add", self.add, methods=["GET", "POST"]),
            Route("/spending", self.spending),
            Route("/history.csv", self.history),
            Route("/patients", self.patients),
            Route("/patient", self.patient),
            Route("/patient", self.withdraw, methods=["POST"]),
        ]
        guarded = [Middleware(BaseHTTPMiddleware, dispatch=partial(guard, self.token))]
        handlers: Any = dict.fromkeys((MedprivError, OSError), self.fault)
        return Starlette(routes=routes, middleware=guarded, exception_handlers=handlers)

    async def requests(self, request: Request) -> Response:
        items, shown = self.inbox.items(), request.query_params.get("state")
        order = sorted(items, key=lambda each: list(State).index(each.state))
        return self._page(
            "requests",
            **_paged([each for each in order if shown in (None, each.state)], request),
            counts={state: Counter(each.state for each in items)[state] for state in State},
            shown=shown,
            activity=Activity.at(self.inbox),
            unread=self.inbox.faults,
        )

    async def request(self, request: Request) -> Response:
        item, activity = self._item(request), Activity.at(self.inbox)
        quote = stated(item.terms, self.inbox.service.policy)
        fault = activity.faults.get(item.terms.id, "")
        if can_approve := bool(item.file and item.state in (State.WAITING, State.DECLINED)):
            try:
                quote = self.inbox.quote(item)
            except MedprivError as error:
                fault, can_approve = str(error), False
        return self._page(
            "request",
            item=item,
            activity=activity,
            quote=quote,
            fault=fault,
            can_approve=can_approve,
        )

    async def decide(self, request: Request) -> Response:
        form, item = await self._form(request), self._item(request)
        if form.get("seen") != item.terms.cover.study.digest():
            raise MedprivError("The request has changed since you opened it. Read it again.")
        if form.get("decision") not in ("approve", "decline"):
            raise MedprivError("Choose whether to approve or to decline.")
        is_approved = form["decision"] == "approve"
        reason = "" if is_approved else form.get("reason", "")
        self.inbox.decide(item, is_approved, form.get("by", ""), reason)
        return RedirectResponse(self.link("/"), 303)

    async def reply(self, request: Request) -> Response:
        path = self.inbox.to_send(self._item(request))
        return FileResponse(path, filename=path.name)

    async def add(self, request: Request) -> Response:
        if request.method != "POST":
            return self._page("add")
        async with request.form() as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise MedprivError("Choose the coordinator's file.")
            content = await file.read(self.inbox.service.policy.max_bytes + 1)
        try:
            terms = self.inbox.receive(content)
        except MedprivError as error:
            raise MedprivError(f"{file.filename} was not added: {error}.") from error
        return RedirectResponse(self.link("/request", id=terms.id), 303)

    async def spending(self, request: Request) -> Response:
        runs = [each for each in history(self.inbox.service.ledger) if each.event == SPENT]
        most = max(patients(self.inbox.service.config), key=lambda p: p.spent, default=None)
        return self._page("spending", **_paged(runs[::-1], request), most=most)

    async def history(self, request: Request) -> Response:
        content = table_bytes(as_rows(history(self.inbox.service.ledger)))
        saved = {"Content-Disposition": 'attachment; filename="history.csv"'}
        return Response(content, headers=saved, media_type="text/csv")

    async def patients(self, request: Request) -> Response:
        sought, config = request.query_params.get("find", ""), self.inbox.service.config
        found = [p for p in patients(config) if identity(sought).casefold() in p.id.casefold()]
        if sought.strip() and (known := find_patient(config, sought)):
            found = [known, *(each for each in found if each.id != known.id)]
        return self._page("patients", **_paged(found, request), sought=sought)

    async def patient(self, request: Request) -> Response:
        return self._page("patient", patient=self._patient(request), done=None)

    async def withdraw(self, request: Request) -> Response:
        form = await self._form(request)
        if not form.get("sure"):
            raise MedprivError("Tick the box to confirm the withdrawal.")
        config, by, reason = self.inbox.service.config, form.get("by", ""), form.get("reason", "")
        done = withdraw(config, self._patient(request).id, by, reason, wait=False)
        return self._page("patient", patient=done.patient, done=done)

    async def fault(self, request: Request, error: Exception) -> Response:
        return self._page("fault", 400, fault=str(error))

    def link(self, path: str, **query: object) -> str:
        given = {name: value for name, value in query.items() if value}
        return f"{path}?{urlencode(given | {'token': self.token})}"

    async def _form(self, request: Request) -> dict[str, str]:
        async with request.form(max_files=0) as form:
            self.operator = str(form.get("by", "")).strip() or self.operator
            return {name: str(value) for name, value in form.items()}

    def _item(self, request: Request) -> Item:
        if item := self.inbox.item(request.query_params.get("id", "")):
            return item
        raise MedprivError("That request is no longer in the inbox.")

    def _patient(self, request: Request) -> Patient:
        name = request.query_params.get("id", "")
        if patient := name.strip() and find_patient(self.inbox.service.config, name):
            return patient
        raise MedprivError(f"Nobody here has the ID {name}.")

    def _page(self, name: str, status: int = 200, **values: object) -> Response:
        values |= {"page": name, "config": self.inbox.service.config, "folder": self.inbox.folder}
        values |= {"operator": self.operator or getpass.getuser(), "token": self.token}
        return HTMLResponse(self._templates.get_template(f"{name}.html").render(values), status)

    @cached_property
    def _templates(self) -> Environment:
        templates = Environment(
            loader=PackageLoader("medpriv.desk", "pages"),
            autoescape=True,
            undefined=StrictUndefined,
            finalize=lambda own: own if isinstance(own, Markup) else printable(str(own)),
        )
        templates.globals |= {"link": self.link, "expiry": expiry, "study_of": study_of}
        templates.filters |= {"utc": in_utc, "figure": _figure}
        return templates


def _paged(rows: list[Any], request: Request) -> dict[str, Any]:
    asked, pages = request.query_params.get("page", ""), max(1, math.ceil(len(rows) / _ROWS))
    number = min(max(int(asked[:9]), 1), pages) if asked.isdecimal() else 1
    return {"rows": rows[(number - 1) * _ROWS :][:_ROWS], "number": number, "pages": pages}


def _figure(value: float, unbounded: str = "") -> str:
    return f"{value:g}" if value < math.inf else unbounded
