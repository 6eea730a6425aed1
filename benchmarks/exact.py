"""What `exact=True` gives and costs on the CPU, beside the default and `weights="float32"`."""

import argparse
import resource
import time

import torch

import ailia_py

TEXT = "The Eiffel Tower was built for the World's Fair of 1889, and stands in the city of"


def timed(function):
    start = time.process_time()
    return function(), time.process_time() - start


def peak_memory(source):
    model = ailia_py.load_model(source, "cpu", exact=True)
    logits, seconds = timed(lambda: model(torch.arange(1000, 1256)[None]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    print(f"256 tokens: peak {peak / 1e9:.2f} GB, {seconds:.1f} s of CPU")
    assert logits.sum().isfinite()


def compare(source):
    settings = {"float32": {"weights": "float32"}, "default": {}, "exact": {"exact": True}}
    truth = None
    for name, options in settings.items():
        model = ailia_py.load_model(source, "cpu", **options)
        ids = ailia_py.prepare_inputs(model, TEXT).ids
        logits = model(ids)
        truth = logits if truth is None else truth
        ailia_py.generate(model, ids, max_tokens=2)  # compiles the kernels
        _, forward = timed(lambda model=model, ids=ids: model(ids))
        reply, generating = timed(lambda m=model, i=ids: ailia_py.generate(m, i, max_tokens=16))
        with model.blk[0].register_forward_hook(lambda *_: None):
            moved = (model(ids) - logits).abs().max()
            same = ailia_py.generate(model, ids, max_tokens=16).ids == reply.ids
        print(
            f"{name}: {sum(each.nbytes for each in model.parameters()) / 1e6:.0f} MB for "
            f"{model.num_parameters():,} weights; logits {(logits - truth).abs().max():.1e} from "
            f"float32; an idle hook moves them {moved:.1e}, same reply: {same}; CPU time "
            f"{forward:.2f} s for {ids.shape[1]} tokens, {generating:.2f} s for a reply of "
            f"{len(reply.ids)}"
        )
    transforms(model, ids)


def transforms(model, ids):
    def logits(x):
        return model(ids, embeddings=x)[0, -1]

    def error(found, truth):
        return f"{(found - truth).norm() / truth.norm():.1e}"

    torch.manual_seed(0)
    x = model.embed(ids)
    direction, step = torch.randn_like(x) * x.std(), 3e-3
    differences = (logits(x + step * direction) - logits(x - step * direction)) / (2 * step)
    truth, tangent = torch.func.jvp(logits, (x,), (direction,))
    best = truth.argmax()
    gradient = torch.func.grad(lambda x: logits(x)[best])(x)
    batch = torch.func.vmap(logits)(torch.stack([x, direction]))
    compiled = torch.compile(logits, backend="aot_eager", fullgraph=True)(x)
    print("Relative errors. jvp against central differences:", error(tangent, differences))
    print("grad against jvp:", error((gradient * direction).sum(), tangent[best]))
    print("vmap:", error(batch[0], truth), "compile:", error(compiled, truth))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--memory", action="store_true", help="only the peak of one forward pass")
    args = parser.parse_args()
    (peak_memory if args.memory else compare)(args.model)
