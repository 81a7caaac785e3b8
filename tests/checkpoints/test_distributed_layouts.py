"""Folders of torch.distributed.checkpoint in which each rank describes only its own part."""

import dataclasses

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

from workbench import WorkbenchError, open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STATE = {"fc.weight": torch.arange(24.0).view(6, 4), "fc.bias": torch.arange(6.0), "gain": torch.ones(1)}


@pytest.mark.parametrize(
    ("writer", "options"),
    [
        (dcp.FileSystemWriter, {"use_collectives": False}),
        (lambda path: dcp.FileSystemWriter(path, single_file_per_rank=False), {}),
        (lambda path: dcp.FileSystemWriter(path, serialization_format=SerializationFormat.SAFETENSORS), {}),
        (dcp.HuggingFaceStorageWriter, {}),
        (lambda path: dcp.HuggingFaceStorageWriter(path, save_distributed=True), {}),
        (lambda path: dcp.HuggingFaceStorageWriter(path, save_distributed=True, enable_consolidation=True), {}),
    ],
)
def test_each_writer_of_pytorch_is_read(tmp_path, writer, options):
    dcp.save(STATE, storage_writer=writer(str(tmp_path)), no_dist=True, **options)
    torch.testing.assert_close(dict(open_checkpoint(tmp_path)), STATE, rtol=0, atol=0)


class RowsOfOneRank(dcp.DefaultSavePlanner):
    """Plans two rows of the weight, as a rank does for its shard of a DTensor."""

    def __init__(self, rank):
        super().__init__()
        self.rank = rank

    def create_local_plan(self):
        plan = super().create_local_plan()
        weight, *others = plan.items
        chunk = ChunkStorageMetadata(torch.Size([2 * self.rank, 0]), torch.Size([2, 4]))
        data = dataclasses.replace(weight.tensor_data, chunk=chunk)
        weight = dataclasses.replace(weight, index=MetadataIndex("fc.weight", chunk.offsets), tensor_data=data)
        self.plan = dataclasses.replace(plan, items=[weight, *others])
        return self.plan

    def resolve_data(self, item):
        whole = STATE[item.index.fqn]
        return whole[2 * self.rank :][:2].clone() if whole.ndim == 2 else whole


def save_as_ranks(make_writer):
    for rank in range(3):
        planner, writer = RowsOfOneRank(rank), make_writer()
        planner.set_up_planner(STATE, is_coordinator=True)
        writer.set_up_storage_writer(True, rank=rank, use_collectives=False)
        plan = writer.prepare_local_plan(planner.create_local_plan())
        if isinstance(writer, dcp.HuggingFaceStorageWriter):
            plan = writer.prepare_global_plan([plan] * 3)[rank]
        sizes = {name: tensor.shape for name, tensor in STATE.items()}
        metadata = dcp.Metadata(
            {
                item.index.fqn: dcp.TensorStorageMetadata(
                    item.tensor_data.properties, sizes[item.index.fqn], [item.tensor_data.chunk]
                )
                for item in plan.items
            }
        )
        writer.finish(metadata, [writer.write_data(plan, planner).wait()])


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
@pytest.mark.parametrize(("is_safetensors", "middle"), [(False, "__1.metadata"), (True, "shard-00002*")])
def test_the_parts_of_all_ranks_are_joined_and_a_lost_rank_is_noticed(tmp_path, is_safetensors, middle):
    if is_safetensors:
        save_as_ranks(lambda: dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True))
    else:
        save_as_ranks(lambda: dcp.FileSystemWriter(tmp_path))
    torch.testing.assert_close(dict(open_checkpoint(tmp_path)), STATE, rtol=0, atol=0)
    next(tmp_path.glob(middle)).unlink()
    with pytest.raises(WorkbenchError, match="lacks the files of some ranks"):
        open_checkpoint(tmp_path)


def test_a_deepspeed_folder_says_how_to_gather_it(tmp_path):
    for rank in range(2):
        torch.save({"module": {"weight": torch.empty(0)}}, tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    with pytest.raises(WorkbenchError, match="zero_to_fp32"):
        open_checkpoint(tmp_path)
