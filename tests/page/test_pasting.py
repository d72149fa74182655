import json

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.extended

MATRIX = [[2, 0.5, -1], [0.125, 0.25, 3]]


@pytest.fixture
def paste(module):
    body = """try { return m.readPasted(...given) }
              catch (error) { if (error.constructor.name === "Unreadable") return error.message; throw error }"""
    return lambda text, **options: module("tensors/pasted.js", body, [text, {"axes": 2} | options])


@pytest.mark.parametrize("shape", [(), (1,), (40,), (2, 3), (2, 1, 3, 2)])
@pytest.mark.parametrize("scale", [1, 1e-12, 1e20])
def test_what_numpy_torch_and_json_print_reads_back(paste, shape, scale):
    array = np.asarray(np.random.default_rng(0).integers(-99, 99, shape) / 4 * scale)
    tensor = torch.tensor(array, requires_grad=True)
    printed = [repr(array), repr(array.astype(np.float32)), repr(tensor), repr(tensor.float() * 1)]
    printed += [repr(torch.nn.Parameter(tensor)), str(array), json.dumps(array.tolist(), indent=2), repr(array[()])]
    printed += [repr(list(array)), repr(tuple(tensor))] if shape else []
    for text in printed:
        read = paste(text, axes=len(shape))
        assert read["shape"] == list(shape), text
        np.testing.assert_allclose(np.array(read["values"], float), array, rtol=1e-6, err_msg=text)


@pytest.mark.parametrize(
    "text",
    [
        "2\t0.5\t-1\r\n0.125\t0.25\t3\r\n",
        "2,0.5,-1\n0.125,0.25,3",
        "2, 0.5, -1\n\n0.125, 0.25, 3\n,,\n",
        '"2","0.5","-1"\n"0.125","0.25","3"',
        '2,"0,5",-1\n"0,125","0,25",3',
        "2;0,5;-1\n0,125;0,25;3",
        "2\t0,5\t\u22121\n0,125\t0,25\t3",
        "  2   0.5  -1\n  .125  2.5E-01  +3.",
        "2 0,5 -1\n0,125 0,25 3",
        "Logits of run 3\n\ncat\tdog\tbird\n2\t0.5\t-1\n0.125\t0.25\t3",
        "Logits of run 3\ncat (raw),dog,bird\n2,0.5,-1\n0.125,0.25,3",
        "\ufeff,cat,dog,bird\n0,2,0.5,-1\n1,0.125,0.25,3",
        "     cat   dog  bird\n0  2.000  0.50  -1.0\n1  0.125  0.25   3.0",
        "\t2\t0.5\t-1\t\n\t0.125\t0.25\t3\t",
        "[2, 0.5, -1],\n[0.125, 0.25, 3],",
        "torch.tensor(data=[[2, 0.5, -1], [0.125, 0.25, 3]])",
        "logits = torch.tensor([[2, 0.5, -1], [0.125, 0.25, 3]], device='cuda:0')",
    ],
)
def test_cells_and_lists_as_people_have_them(paste, text):
    assert paste(text)["tensor"] == MATRIX


@pytest.mark.parametrize(
    "text",
    [
        "Array([0.5, 2. ], dtype=float32, weak_type=True)",
        "tf.Tensor([0.5 2. ], shape=(2,), dtype=float32)",
        "<tf.Tensor: shape=(2,), dtype=float32, numpy=array([0.5, 2. ], dtype=float32)>",
        "Tensor(shape=[2], dtype=float32, place=Place(gpu:0), stop_gradient=True,\n       [0.50000000, 2.        ])",
        "tensor([0.5000, 2.0000], dtype=torch.float32, grad_fn=<AddBackward0>)",
        "[np.float32(0.5), np.float32(2.0)]",
        '{"data": [0.5, 2], "dtype": "float32", "shape": [2]}',
    ],
)
def test_a_printed_type_is_kept(paste, text):
    assert paste(text)["tensor"] == {"dtype": "float32", "shape": [2], "data": [0.5, 2]}


def test_values_that_are_not_plain_numbers(paste):
    special = [float("nan"), float("inf"), float("-inf")]
    spelt = ["NaN", "Infinity", "-Infinity"]
    as_object = json.dumps({"dtype": "float64", "shape": [3], "data": special})
    for text in (repr(torch.tensor(special)), str(np.array(special)), json.dumps(spelt), as_object, "NaN\nInf\n-inf"):
        assert paste(text, axes=1)["values"] == spelt, text
    assert paste("tensor(nan, device='cuda:0')", axes=0, name="loss")["values"] == "NaN"
    assert paste(repr(np.array([True, False])))["values"] == paste("TRUE\tFALSE", axes=1)["values"] == [True, False]


@pytest.mark.parametrize(
    ("text", "axes", "tensor"),
    [
        ("1\n2", 1, [1, 2]),
        ("1\t2", 1, [1, 2]),
        ("1\n2", 2, [[1], [2]]),
        ("1\t2", 2, [[1, 2]]),
        ("1", 0, 1),
        ("1", 1, [1]),
        ("Price in week 3\n1\n2", 1, [1, 2]),
    ],
)
def test_a_line_of_cells_takes_the_axes_that_are_expected(paste, text, axes, tensor):
    assert paste(text, axes=axes)["tensor"] == tensor


@pytest.mark.parametrize(
    "text",
    [
        "loss: 3.0000",
        "Loss=3.0,",
        "train loss 3.0",
        "ce: 3",
        "[3.0]",
        "tensor([[3.]])",
        "loss = tensor(3.0000, grad_fn=<NllLossBackward0>)",
        "Epoch 2/10 - 1s 5ms/step - accuracy: 0.91 - loss: 3.0000 - val_loss: 4.1",
        "{'loss': 3.0, 'grad_norm': 1.2, 'learning_rate': 5e-05, 'epoch': 0.4}",
        '{"train/loss": 3.0, "step": 40}',
        "[12:00:01] step 40 | loss=3.000 | lr=1e-3",
        "100%|█| 5/5 [00:01<00:00, 4.2it/s, loss=3]",
        "Test loss: 3.0\n",
        "loss=3.0 (3.4)",
        "tensor(3., device='cuda:0', requires_grad=True)",
    ],
)
def test_one_number_as_a_log_has_it(paste, text):
    assert paste(text, axes=0, name="loss")["tensor"] == 3


def test_a_comma_between_class_ids_is_no_decimal_comma(paste):
    assert paste("0,2", axes=1, whole=True)["tensor"] == [0, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (repr(torch.zeros(2000)), "not printed"),
        ("[[1, 2], [3]]", "row 2 has 1 value, but row 1 has 2 values"),
        ("1\t2\n3", "row 2 has 1 value"),
        ("1\t\t2", "missing in row 1, column 2"),
        ("a\tb\n1\t2\n\n\t3", "missing in row 4, column 1"),
        (",a,b\n0,1,2\n1,3,", "missing in row 3, column 3"),
        ("label\n0\n\n2\n", "row 3 is empty"),
        ("[[1, 2], [3, , 4]]", "missing at [1, 1]"),
        ("train_loss: 0.5 - val_loss: 0.7", "“train_loss” and “val_loss”; keep one"),
        ("loss: 3,5", "one number or several"),
        ("loss: 1 2 3", "not a number"),
        ("loss 1 2", "not a number"),
        ("ce=0.25 (0.31)", "outside"),
        ("tensor([nan, ..., nan], device='cuda:0')", "not printed"),
        ("loss: 12%", "not a number"),
        ("[1, 2", "never closed"),
        ("[1, 2]]", "never opened"),
        ("[1, 2] 3", "outside"),
        ("[1, null]", "“null” is not a number"),
        ("1.o\n2", "“1.o” is not a number"),
        ("#DIV/0!\n2", "“#DIV/0!” is not a number"),
        ("cat\t1\n2\t3", "“cat” is not a number"),
        ("50%", "not a number"),
        ("hello", "“hello” is not a number"),
        ("0,5\n1,5", "one number or several"),
        ("1,234.5\n2", "one number or several"),
        ('2.5,"1,234.25"', "thousands or decimals"),
        ("1,234\t5", "thousands or decimals"),
        ("(1.5)\n(2.5)", "minus"),
        ("1\u202f234,5\n2\u202f000,0", "not a number"),
        (repr(torch.eye(2).to_sparse()), "x.tolist()"),
        ("1e999", "too large"),
        ("[9007199254740993]", "too large"),
        ("[" * 100_000, "too deeply"),
        ('{"inputs": {"input": [1]}}', "one tensor"),
    ],
    ids=lambda value: value[:24],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_cause(paste, text, cause):
    assert cause in paste(text, name="loss")
