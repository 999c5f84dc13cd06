"""Traces and checks one step in this process, as dshost-export would."""

from dshost.export import graphs
from dshost.export.batch import Layout
from dshost.export.compiler import Compiled
from dshost.export.plain_module import plain_steps
from dshost.export.processor import Processor
from dshost.export.program import Program
from dshost.export.weights import weights_of


def build(model, loss, batches, split="train", precision="fp32", sequences=None):
    """Raises a Refusal unless the graphs give PyTorch's numbers and gradients at several sizes."""
    layout = Layout.of(batches, sequences, "cpu")
    step = plain_steps(model, loss, None)[split]
    program = Program(model, weights_of(model), step, layout, split, precision, "cpu", None)
    return graphs.build(program, graphs.rehearse(program), [split], Processor.choose(None))


def interpret(monkeypatch, spoil=lambda outputs: outputs, meddle=lambda inputs: inputs):
    """Puts the traced graph itself in the compiled one's place."""

    class Interpreted(Compiled):
        def load(self, device):
            return lambda inputs: spoil(list(self.library(*meddle(inputs))))

    monkeypatch.setattr(graphs, "compile_graph", lambda graph, *_: Interpreted(graph, []))
