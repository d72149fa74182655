"""The one place where an error gets its status."""

import logging
import traceback

from lossd import devices
from lossd.server.transport.messages import Outgoing
from lossd_client import errors
from lossd_client.errors import LossdError, UnavailableError
from lossd_client.wire import json_form

_STATUS_BY_CODE = {"forbidden": 403, "method": 405, "stalled": 408, "abandoned": 499, "storage_full": 507}
_STATUS: dict[type, int] = {
    errors.UnreadableError: 400,
    errors.AccessError: 401,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.LimitError: 413,
    errors.InvalidError: 422,
    errors.DTypeError: 422,
    UnavailableError: 503,
    LossdError: 500,
}
_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}
_log = logging.getLogger("lossd")


def as_error(error: Exception, request_id: str = "") -> Outgoing:
    if isinstance(error, LossdError):
        ours = error
    elif devices.is_out_of_memory(error):
        message = "the device ran out of memory; try again, or send a smaller batch"
        ours = UnavailableError(message, code="out_of_memory")
    else:
        _log.error("a request failed", exc_info=error, extra={"request_id": request_id})
        ours = LossdError(f"lossd failed on this request; its log has the details under {request_id}")
    _release_locals(error)
    status = _STATUS_BY_CODE.get(ours.code) or next(_STATUS[kind] for kind in type(ours).__mro__ if kind in _STATUS)
    return Outgoing(
        [json_form.encode(ours.document())], json_form.MEDIA_TYPE, status, _HEADERS.get(status, ()), ours.code
    )


def _release_locals(error: BaseException | None) -> None:
    """A frame that names its own exception forms a cycle, which would keep the request's tensors until a collection."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
