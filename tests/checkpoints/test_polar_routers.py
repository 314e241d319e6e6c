import shutil
from pathlib import Path

import pytest
import torch

import longctx
from longctx.checkpoints.polar_routers import read_topk
from longctx.errors import DataError
from tests.sparse_cases import FOLDER, import_arguments, imported

TABLE = "layer,batch_size,optimal_k\n0,3,48\n1,3,64\n"


@pytest.fixture
def copy():
    return Path(shutil.copytree(FOLDER, "copy"))


def table_folder(text, encoding="utf-8"):
    Path("mlp_router_configs_bsize_3.csv").write_bytes(text.encode(encoding))
    return Path()


@pytest.mark.parametrize(("kind", "weight"), [("mlp", "fc2.weight"), ("attn", "linear1.weight")])
def test_a_missing_doubled_or_misshapen_file_names_its_layer(cli, copy, kind, weight):
    def error():
        return cli(*import_arguments("both", copy)).error

    (path,) = copy.glob(f"routers/{kind}/{kind}_router_2-*")
    second = shutil.copy(path, path.with_name(f"{kind}_router_2-0.5-0.5.pt"))
    assert "two files for layer 2" in error()
    path.unlink()
    tensors = torch.load(second)
    torch.save(tensors | {weight: tensors[weight][:-1]}, second)
    assert all(part in error() for part in ("layer 2's router", f"{weight} is", second.name))
    second.rename(second.with_name(f"{kind}_router_4-0.5.pt"))
    assert "is for layer 4, and the model has 4 layers" in error()
    second.with_name(f"{kind}_router_4-0.5.pt").unlink()
    assert "missing for layer 2" in error()
    assert not Path("both").exists()


def test_flags_that_do_not_go_together(cli):
    convert = ["convert", "hf-to-native", FOLDER / "model", "out"]
    assert "--mlp-routers too" in cli(*convert, "--topk", FOLDER / "topk").error
    convert += ["--mlp-routers", FOLDER / "routers/mlp"]
    assert "--topk" in cli(*convert).error
    assert cli(*convert, "model.sparse.mlp_rule=threshold").status == 0


def test_an_export_is_the_dense_model(cli):
    assert "no routers" in cli("convert", "native-to-hf", imported(cli, "both"), "out").err
    torch.testing.assert_close(longctx.load("out").state_dict(), longctx.load(FOLDER / "model").state_dict())


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE.replace("\n", "\r\n").rstrip(), "utf-8-sig"),
        (TABLE.replace(",", "\t"), "utf-16"),
        ("sep=;\nCalibrated k;;\n" + TABLE.replace(",", ";") + ";;\n", "utf-8"),
        ('\n"Optimal K", Layer\n64.0, 1\n\n"48", 0\n', "utf-8"),
    ],
)
def test_tables_as_people_save_them(text, encoding):
    assert read_topk(table_folder(text, encoding), 2) == {3: [48, 64]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "1,3,5", "csv:4: layer 1 is given twice"),
        (TABLE + "2,3,5", "csv:4: layer 2 is not one of"),
        (TABLE.replace("64", "0"), "csv:3: layer 1 has k = 0"),
        (TABLE.replace("64", "1.000"), "csv:3: optimal_k is '1.000'"),
        (TABLE.replace("64", "1,064"), "csv:3: 4 values under 3 names"),
        (TABLE.replace("0,3,48\n", ""), "missing for layer 0"),
        ("0,3,48\n1,3,64", "csv:1: the header"),
        ("", "csv:1: the header"),
    ],
)
def test_a_bad_table_gives_its_line(text, message):
    with pytest.raises(DataError, match=message):
        read_topk(table_folder(text), 2)
