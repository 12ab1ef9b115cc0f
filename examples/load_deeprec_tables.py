"""Publishes an ONNX export with the rows of DeepRec's embedding variables, so that callers keep sending raw ids.

    python examples/load_deeprec_tables.py model.onnx tables.npz models/ctr \
        --table item_id item.weight:0 input_layer/item_embedding

`tables.npz` holds a checkpoint's `<variable>-keys` and `<variable>-values` arrays. In the export each table is an
initializer of the right width that an ordinary Gather reads. Its rows have no key and stay as they are, so one row is
enough: with `unknown_ids: default`, row 0 answers for an id that training has not seen.
"""

import argparse
import re
import sys
import tempfile

import numpy as np

from freshrank import FreshrankError, Publisher

BYTES_PER_VERSION = 2**28


def read_variable(arrays, variable):
    """Its keys and values, joined over the `part_N` pieces in which a partitioned variable is saved."""
    names = [name.removesuffix("-keys") for name in arrays if name.endswith("-keys")]
    parts = [name for name in names if variable in (name, re.sub(r"/part_\d+", "", name))]
    if not parts:
        sys.exit(f"there is no array {variable}-keys; the variables are: {', '.join(names) or 'none'}")
    if missing := [name for name in parts if f"{name}-values" not in arrays]:
        sys.exit(f"there is no array {missing[0]}-values")
    keys, values = (np.concatenate([arrays[f"{name}-{kind}"] for name in parts]) for kind in ("keys", "values"))
    if len(keys) != len(values):
        sys.exit(f"{variable} has {len(keys)} keys and {len(values)} rows of values")
    return keys, values


def publish(export, inputs, tables, folder):
    # Placeholder rows are often equal, and must not be taken for copies of one table.
    with Publisher(folder, untied=True) as publisher:
        version = publisher.publish(export, keys={name: [] for name in inputs})
        for table, (keys, values) in tables.items():
            step = max(1, BYTES_PER_VERSION // max(1, values[:1].nbytes))
            for start in range(0, len(keys), step):
                version = publisher.update(rows={table: (keys[start : start + step], values[start : start + step])})
    return version


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export")
    parser.add_argument("arrays")
    parser.add_argument("model_folder")
    parser.add_argument("--table", nargs=3, action="append", required=True, metavar=("INPUT", "TABLE", "VARIABLE"))
    args = parser.parse_args()

    with np.load(args.arrays) as arrays:
        tables = {table: read_variable(arrays, variable) for _, table, variable in args.table}
    inputs = [name for name, _, _ in args.table]
    # A wrong name or width must show before the real folder has a version with no keys.
    with tempfile.TemporaryDirectory() as trial:
        publish(args.export, inputs, {table: (k[:1], v[:1]) for table, (k, v) in tables.items()}, trial)
    version = publish(args.export, inputs, tables, args.model_folder)
    print(f"version {version} holds all {sum(len(keys) for keys, _ in tables.values())} rows")


if __name__ == "__main__":
    try:
        main()
    except (FreshrankError, OSError) as error:
        sys.exit(f"error: {error}")
