"""Hyper-connections: a token has several residual streams, which are mixed before and after each sublayer."""

import torch

from torch_npu.operators.tables import EXTENSION, operator


@operator(EXTENSION)
def npu_hc_pre_v3(x, weight, scale, base, pre_mix, *, hc_mult, hc_sinkhorn_iters, norm_eps, hc_eps):
    """The sublayer's input and three sets of shares. With `pre_mix`, the input uses those of the sublayer before."""
    flat = x.flatten(-2).double()
    mixes = flat * torch.rsqrt(flat.square().mean(-1, keepdim=True) + norm_eps) @ weight.double().T
    sizes = [hc_mult, hc_mult, hc_mult**2]
    pre, post, carry = map(torch.addcmul, base.double().split(sizes), mixes.split(sizes, -1), scale.double().unbind())
    pre, carry = pre.sigmoid() + hc_eps, carry.unflatten(-1, (hc_mult, hc_mult)).softmax(-1) + hc_eps
    for axis in [-2, *[-1, -2] * (hc_sinkhorn_iters - 1)]:
        carry = carry / (carry.sum(axis, keepdim=True) + hc_eps)
    merged = ((pre if pre_mix is None else pre_mix.double())[..., None] * x).sum(-2)
    return merged.to(x.dtype), 2 * post.sigmoid().float(), carry.float(), pre.float()


@operator(EXTENSION)
def npu_hc_pre_v2(x, weight, scale, base, streams, rounds, norm_eps, hc_eps):
    options = {"hc_mult": streams, "hc_sinkhorn_iters": rounds, "norm_eps": norm_eps, "hc_eps": hc_eps}
    return npu_hc_pre_v3(x, weight, scale, base, None, **options)[:3]


@operator(EXTENSION)
def npu_hc_post(x, residual, post, carry):
    return (post.double()[..., None] * x[..., None, :] + carry.double().mT @ residual.double()).to(x.dtype)
