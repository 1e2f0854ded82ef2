"""Clipping and AdamW on DTensor shards, in two processes."""

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import fastlm


def _rank(rank, rendezvous):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    layouts = [((5, 3), Shard(0)), ((1, 4), Shard(0)), ((3,), Replicate()), ((2, 2), Replicate())]
    whole = [torch.nn.Parameter(torch.randn(shape)) for shape, _ in layouts]
    sharded = []
    for parameter, (_, placement) in zip(whole, layouts, strict=True):
        parameter.grad = torch.randn_like(parameter)
        sharded.append(torch.nn.Parameter(distribute_tensor(parameter.detach().clone(), mesh, [placement])))
        sharded[-1].grad = distribute_tensor(parameter.grad.clone(), mesh, [placement])
    sharded[-1].grad = DTensor.from_local(whole[-1].grad * (0.25 + rank / 2), mesh, [Partial()])

    torch.testing.assert_close(
        fastlm.clip_grad_norm_(sharded, 2.0), torch.nn.utils.clip_grad_norm_(whole, 2.0)
    )
    torch.testing.assert_close([x.grad.full_tensor() for x in sharded], [x.grad for x in whole])
    for parameters in (whole, sharded):
        fastlm.optim.AdamW(parameters, eps=1.0, lr=0.5, max_grad_norm=1.0).step()
    torch.testing.assert_close([x.full_tensor() for x in sharded], whole)
    dist.destroy_process_group()


def test_shards_have_one_global_norm(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mp.spawn(_rank, (tmp_path / "rendezvous",), nprocs=2)
