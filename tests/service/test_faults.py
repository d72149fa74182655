"""Failures of the device and of lossd itself, put in by the test: none of this has met a real GPU."""

from types import SimpleNamespace

import pytest
import torch

from tests.service.calls import BINARY, MSE, SMALL, eventually, loss, metric, ones_against_zeros, refused

HEALTH = ["/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"]
CALLS = [{"json": SMALL}, {"content": ones_against_zeros(50_000), "headers": BINARY}]


def real_allocation_failure():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(1 << 60, dtype=torch.uint8)
    return raised.value


@pytest.mark.parametrize(
    "fault",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY"),
        MemoryError(),
        real_allocation_failure(),
    ],
    ids=["cuda", "runtime", "cublas", "cudnn", "driver", "numpy", "torch"],
)
def test_running_out_of_memory_fails_that_request_alone(start, rigged, fault):
    http = start()
    for call, wanted in zip(CALLS, [1.5, 1], strict=True):
        rigged.fault = fault
        refused(http.post(rigged.path, **call), 503, "smaller batch", code="out_of_memory")
        rigged.fault = None
        assert http.get("/healthz").status_code == 200
        assert loss(http.post(rigged.path, **call)) == wanted
    eventually(lambda: metric(http, "lossd_in_flight_bytes") == 0)


def test_a_spoiled_cuda_context_fails_the_health_checks(start, monkeypatch):
    http, stream = start(), SimpleNamespace(query=lambda: True)
    answers = {"is_initialized": True, "device_count": 1, "memory_reserved": 1 << 20, "default_stream": stream}
    for name, value in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert [http.get(path).status_code for path in HEALTH] == [200] * 4

    def assertion_was_triggered():
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    stream.query = assertion_was_triggered
    for path in HEALTH:
        refused(http.get(path), 503, "restart", code="device_lost")


@pytest.mark.parametrize("call", CALLS, ids=["small", "large"])
def test_a_bug_shows_its_details_in_the_log_alone(start, rigged, caplog, call):
    http, rigged.fault = start(), KeyError("/srv/secret/place.py")
    response = http.post(rigged.path, **call)
    request_id = response.headers["x-request-id"]
    refused(response, 500, request_id, code="internal")
    assert "secret" not in response.text
    [record] = [record for record in caplog.records if record.exc_info]
    assert (record.request_id, record.exc_info[1]) == (request_id, rigged.fault)
    assert loss(http.post(MSE, json=SMALL)) == 2.5
