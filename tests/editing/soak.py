"""Random edits with training steps, real interrupts, undo and redo between them, and what must hold throughout."""

import collections
import copy
import functools
import pickle
import random
import tempfile
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

import workbench
from tests import mixtures
from tests.editing.test_random_edits import EDITS, TOKEN_EDITS, language_model
from tests.interrupting import Clock, process_state
from tests.models import convnet, images, snapshot
from workbench import Workbench, WorkbenchError, surgery
from workbench.model.state.grids import GRIDS
from workbench.model.structure.tree import Tree


def a_layer(wb, rng):
    return f"model.layers.{rng.randrange(len(wb.model.model.layers))}"


def a_part(wb, rng):
    return rng.choice([None, "model.layers", "*.self_attn", "*.mlp", "*.q_proj", "lm_head", a_layer(wb, rng)])


def scaled_weights(wb):
    return {name: each * 0.9 if each.is_floating_point() else each for name, each in wb.model.state_dict().items()}


@functools.cache
def narrower_weights():
    wb = Workbench(convnet(), images())
    wb.slim(amount=0.5)
    return wb.model.state_dict()


TRANSFORMER_EDITS = [
    lambda wb, rng: (rng.choice(["freeze", "unfreeze", "release_masks", "merge_lora"]), [a_part(wb, rng)], {}),
    lambda wb, rng: ("prune", [a_part(wb, rng), rng.random()], {"method": rng.choice(["magnitude", "sparsegpt"])}),
    lambda wb, rng: ("prune", [a_part(wb, rng)], {"pattern": "2:4"}),
    lambda wb, rng: ("slim", [a_part(wb, rng), 0.5], {"only": rng.choice(["heads", "MLP units", "experts"])}),
    lambda wb, rng: (rng.choice(["remove", "duplicate"]), [a_layer(wb, rng)], {}),
    lambda wb, rng: ("add_lora", [a_part(wb, rng)], {"rank": 2, "seed": 0}),
    lambda wb, rng: ("factorize", [a_part(wb, rng)], {"rank": 4}),
    lambda wb, rng: ("resize_embedding", [wb.model.config.vocab_size + 2], {"seed": 0}),
    lambda wb, rng: ("set_rates", [rng.random() / 100], {"layer_decay": 0.5}),
    lambda wb, rng: (rng.choice(["checkpoint_activations", "keep_activations"]), [], {}),
    lambda wb, rng: ("distill", [], {"steps": 2, "lr": 1e-6, "seed": 0}),
    lambda wb, rng: ("quantize", [a_part(wb, rng), rng.randint(2, 8)], {"group_size": rng.choice([None, 8])}),
    lambda wb, rng: ("quantize", [a_part(wb, rng)], rng.choice([{"activations": True}, {"average_bits": 5}])),
    lambda wb, rng: ("release_grids", [a_part(wb, rng)], {}),
    lambda wb, rng: ("merge", [[wb.model, scaled_weights(wb)]], {"method": "slerp", "target": a_part(wb, rng)}),
    lambda wb, rng: ("load", [scaled_weights(wb)], {"target": a_part(wb, rng)}),
    lambda wb, rng: ("trim_vocabulary", [[*range(60), *rng.sample(range(60, 64), 2)]], {}),
    lambda wb, rng: ("finalize", [], {}),
]


class Subject(NamedTuple):
    build: Callable
    batches: list
    edits: list


def transformer(family):
    sizes = mixtures.EIGHT_EXPERTS.get(family, {"tie_word_embeddings": True})
    build = functools.partial(mixtures.language_model, family, sizes)
    return Subject(build, [mixtures.tokens(), mixtures.tokens(seed=1)], TRANSFORMER_EDITS)


SUBJECTS = {
    "convnet": Subject(
        convnet, [images(), images().flip(2)], [*EDITS, lambda wb, rng: ("resize_to", [narrower_weights()], {})]
    ),
    "tokens": Subject(functools.partial(language_model, tied=True), [torch.arange(40, 80).view(4, 10)], TOKEN_EDITS),
    "llama": transformer("llama"),
    "mixtral": transformer("mixtral"),
}


class Soak:
    """One sequence. `log` has what it did, and `counts` how often."""

    def __init__(self, subject, seed):
        self.subject, self.rng = subject, random.Random(seed)
        self.log, self.counts = [], collections.Counter()
        self.wb = Workbench(subject.build(), subject.batches[0], history_budget=self.rng.choice([0, 1 << 30]))
        if self.rng.random() < 0.5:
            self.wb.calibrate(subject.batches)
        self.optimizer = torch.optim.AdamW(self.wb.model.parameters(), lr=1e-3)
        self.wb.attach(self.optimizer)

    def run(self, edits):
        moves = [self.edit] * 7 + [self.train] * 2 + [self.walk_the_history]
        with warnings.catch_warnings(action="ignore"):
            while self.counts["edits"] < edits and self.counts["refusals"] < 20 * edits:
                self.rng.choice(moves)()
            self.store()
        return self.counts

    def state(self):
        moments = {
            name: {key: torch.as_tensor(value).numpy().tobytes() for key, value in found.items()}
            for name, parameter in self.wb.model.named_parameters()
            if (found := self.optimizer.state.get(parameter))
        }
        rates = {
            id(each): (group["lr"], group["weight_decay"])
            for group in self.optimizer.param_groups
            for each in group["params"]
        }
        named = {name: rates.get(id(each)) for name, each in self.wb.model.named_parameters()}
        return snapshot(self.wb.model), named, moments, len(self.wb.recipe), process_state()

    def edit(self):
        wb, clock = self.wb, Clock()
        try:
            name, arguments, options = self.rng.choice(self.subject.edits)(wb, self.rng)
        except WorkbenchError:  # no layer of that kind is left to pick
            return
        self.log.append((name, arguments, options))
        apply, before = functools.partial(getattr(wb, name), *arguments, **options), self.state()
        try:
            clock.run(apply)
        except WorkbenchError:
            self.counts["refusals"] += 1
            same(self.state(), before)
            return
        self.counts.update(["edits", f"wb.{name}"])
        after = self.state()
        if after == before:
            return
        wb.undo()
        same(self.state(), before)
        if self.rng.random() < 0.5:
            self.log.append(("interrupt", share := self.rng.random()))
            try:
                clock.run(apply, share)
            except KeyboardInterrupt:
                self.counts["interrupts"] += 1
            if self.state() == before:
                wb.redo()
        else:
            wb.redo()
        same(self.state(), after)

    def train(self):
        model = self.wb.model
        frozen = {name: each.clone() for name, each in model.named_parameters() if not each.requires_grad}
        self.log.append("train")
        self.optimizer.zero_grad()
        output = self.wb._editor.context.example.call(model)
        loss = getattr(output, "logits", output).tanh().sub(0.5).square().mean()
        if loss.requires_grad:
            loss.backward()
        stepped = [id(each) for group in self.optimizer.param_groups for each in group["params"]]
        assert all(stepped.count(id(each)) == 1 for each in model.parameters() if each.requires_grad)
        self.optimizer.step()
        self.counts["training steps"] += 1
        now = dict(model.named_parameters(remove_duplicate=False))
        assert all(torch.equal(now[name], values) for name, values in frozen.items())
        assert not any(now[name][~kept].any() for name, kept in surgery.get_masks(model).items())
        assert all(grid.holds(now[name]) for name, grid in GRIDS.by_name(Tree(model)).items())

    def walk_the_history(self):
        """Back and forth. After training, a step may be refused."""
        before, steps = self.state(), 0
        for _ in range(self.rng.randint(1, 3)):
            here = self.state()
            try:
                self.wb.undo()
            except WorkbenchError:
                same(self.state(), here)
                break
            steps += 1
        self.log.append(("undo and redo", steps))
        for _ in range(steps):
            self.wb.redo()
        self.counts["undos"] += steps
        same(self.state(), before)

    def store(self):
        model, wanted = self.wb.model, snapshot(self.wb.model)
        self.log.append("store")
        same([snapshot(copy.deepcopy(model))], [wanted])
        same([snapshot(pickle.loads(pickle.dumps(model)))], [wanted])
        with tempfile.TemporaryDirectory() as folder:
            self.wb.save(folder)
            same([snapshot(workbench.restore(folder, self.subject.build()))], [wanted])


def same(found, wanted):
    def differences(ours, theirs, path):
        if isinstance(ours, dict) and isinstance(theirs, dict):
            for key in ours.keys() | theirs.keys():
                yield from differences(ours.get(key), theirs.get(key), (*path, key))
        elif ours != theirs:
            yield f"{path}: {ours!r:.200} != {theirs!r:.200}"

    problems = list(differences(dict(enumerate(found)), dict(enumerate(wanted)), ()))
    assert not problems, "\n".join(problems[:3])
