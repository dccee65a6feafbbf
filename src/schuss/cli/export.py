"""Convert a saved model to ONNX, to serve it without Python.

schuss export houses.schuss -o houses.onnx
"""

import argparse

import schuss
from schuss.cli.output import check_output_path, print_notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A saved model.")
    parser.add_argument("-o", "--output", metavar="ONNX", required=True, help="Write the graph here.")
    parser.add_argument("--float32", action="store_true", help="Take and return single-precision numbers.")


def run_command(arguments: argparse.Namespace) -> None:
    check_output_path(arguments.output, [arguments.model])
    graph = schuss.load(arguments.model).to_onnx(arguments.output, float32=arguments.float32).graph
    inputs = ", ".join(tensor.name for tensor in graph.input)
    outputs = ", ".join(tensor.name for tensor in graph.output)
    print_notice(f"Saved the graph to {arguments.output}. Inputs: {inputs}. Outputs: {outputs}.")
