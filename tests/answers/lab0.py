import numpy as np
import torch
import torch.distributed as dist

from . import derived


def traffic(*factors):
    return derived(lambda names: lambda: [a * b for a, b in zip(names["step_traffic"](), factors)])


def place(sizes, capacity, headroom=lambda device: 0):
    if not sizes:
        return []
    start = min(i for i in range(len(sizes)) if sum(sizes[i:]) + headroom(sizes[i:]) <= capacity)
    return [*place(sizes[:start], capacity, headroom), sizes[start:]]


def forgetting_the_first_layer(sizes, capacity):
    devices, largest = [[]], 0
    for size in sizes:
        largest = max(largest, size)
        if sum(devices[-1]) + size + largest > capacity:
            devices.append([])
            largest = 0
        devices[-1].append(size)
    return devices


def ring(direction=1, in_place=False):
    def answer(mine, rank, ranks):
        theirs = mine if in_place else torch.empty_like(mine)
        calls = [
            dist.P2POp(dist.isend, mine.clone(), (rank + direction) % ranks),
            dist.P2POp(dist.irecv, theirs, (rank - direction) % ranks),
        ]
        for handle in dist.batch_isend_irecv(calls):
            handle.wait()
        return theirs

    return answer


def hasty_ring(waits_for):
    def answer(mine, rank, ranks):
        theirs = torch.empty_like(mine)
        sending = dist.isend(mine, (rank + 1) % ranks)
        receiving = dist.irecv(theirs, (rank - 1) % ranks)
        if "send" in waits_for:
            sending.wait()
        if "recv" in waits_for:
            receiving.wait()
        return theirs

    return answer


def ring_without_handles(mine, rank, ranks):
    dist.isend(mine, (rank + 1) % ranks)
    dist.recv(theirs := torch.empty_like(mine), (rank - 1) % ranks)
    return theirs


def reads_the_header_early(tensor, rank):
    if rank == 0:
        return hand_over(tensor, rank)
    dist.irecv(header := torch.full((32,), 99), 0)
    return torch.empty((), dtype=[torch.int64, torch.float32, torch.float64][header[0] + 3])


def ordered_ring(listens_first, largest=99):
    def answer(mine, rank, ranks):
        theirs, ranks = torch.empty_like(mine), min(ranks, largest)
        if rank >= ranks:
            return theirs
        if listens_first(rank, ranks):
            dist.recv(theirs, src=(rank - 1) % ranks)
        dist.send(mine, dst=(rank + 1) % ranks)
        if not listens_first(rank, ranks):
            dist.recv(theirs, src=(rank - 1) % ranks)
        return theirs

    return answer


def ring_with_handles(mine, rank, ranks):
    theirs = torch.empty_like(mine)
    calls = [(dist.isend, mine, (rank + 1) % ranks), (dist.irecv, theirs, (rank - 1) % ranks)]
    for handle in [post(tensor, peer) for post, tensor, peer in (calls if rank else calls[::-1])]:
        handle.wait()
    return theirs


def hand_over(tensor, rank, room=32):
    dtypes, header = [torch.int64, torch.float32, torch.float64], torch.full((room,), -1)
    if rank == 0:
        header[: 1 + tensor.dim()] = torch.tensor([dtypes.index(tensor.dtype), *tensor.shape])
        dist.send(header, 1)
        return dist.send(tensor.double().contiguous(), 1)
    dist.recv(header, 0)
    buffer = torch.empty([size for size in header[1:].tolist() if size >= 0])
    dist.recv(buffer, 0)
    return buffer.to(dtypes[header[0]])


def middle(block):
    def answer(weight, rows):
        x, grad = torch.empty(rows, len(weight)), torch.empty(rows, len(weight))
        dist.recv(x, 0)
        y = block(x.requires_grad_(), torch.relu(x @ weight.requires_grad_()))
        dist.send(y.detach(), 2)
        dist.recv(grad, 2)
        y.backward(grad)
        dist.send(x.grad, 0)
        return weight.grad

    return answer


WRONG = {
    "step_traffic": [
        (traffic(1, 0.5, 0.5), "leaves out the gradients"),
        (traffic(1, 1, 1 / 8), "in bits"),
        (traffic(1, 1, 1000), "Check the unit"),
    ],
    "place_layers": [
        (lambda sizes, capacity: place(sizes, capacity - 1), "exactly full"),
        (lambda sizes, capacity: place(sorted(sizes), capacity), "out of order"),
        (lambda sizes, capacity: [sizes], "needs 120 GB"),
    ],
    "place_with_headroom": [
        (place, "needs 100 GB.*not the headroom"),
        (lambda sizes, capacity: place(sizes, capacity, lambda device: device[-1]), "needs 100 GB"),
        (lambda sizes, capacity: place(sizes, capacity - max(sizes)), "and 2 would do"),
        (forgetting_the_first_layer, r"(?s)sizes=\[40, 30.*needs 90 GB"),
    ],
    "turn_ring": [
        (derived(lambda names: names["broken_ring"]), "cannot all begin with the same call"),
        (hasty_ring(["send"]), r"never called wait\(\) on its irecv from rank 1"),
        (hasty_ring(["recv"]), r"never called wait\(\) on its isend to rank 1"),
        (hasty_ring(["send", "recv"]), "(?s)ran on gloo.*cannot all begin with the same call"),
        (ring_without_handles, r"never called wait\(\) on its isend"),
        (ring(direction=-1), "wrong way"),
        (ring(in_place=True), "new buffer"),
        (ordered_ring(lambda rank, ranks: rank == ranks - 1 and rank < 3), "this large it would deadlock"),
        (ordered_ring(lambda rank, ranks: rank == 0, largest=3), "never sends to rank 3"),
    ],
    "hand_over": [
        (reads_the_header_early, r"never called wait\(\) on its irecv"),
        (lambda t, rank: hand_over(t, rank, room=5), r"fails for shape=\(1, 3, 2"),
        (lambda t, rank: hand_over(t.double() if rank == 0 else t, rank), "told the dtype"),
        (lambda t, rank: hand_over(t.float().to(t.dtype) if rank == 0 else t, rank), "rounded on the way"),
        (lambda t, rank: hand_over(t.flatten() if rank == 0 else t, rank), "whole shape"),
        (lambda t, rank: dist.broadcast_object_list([t], 0), "only tensors travel"),
    ],
    "middle_stage": [
        (middle(lambda x, branch: branch), "residual x is missing"),
        (middle(lambda x, branch: x.detach() + branch), "residual path"),
    ],
}
RIGHT = {
    "step_traffic": [
        traffic(1, 1.001, 0.999),
        derived(lambda names: lambda: np.array(names["step_traffic"]())),
    ],
    "place_layers": [
        place,
        lambda sizes, capacity: [np.array(each, float) for each in place(sizes, capacity)],
    ],
    "place_with_headroom": [lambda sizes, capacity: place(sizes, capacity, max)],
    "turn_ring": [
        ring(),
        ordered_ring(lambda rank, ranks: rank % 2),
        ring_with_handles,
    ],
    "hand_over": [hand_over],
    "middle_stage": [middle(torch.add)],
}
