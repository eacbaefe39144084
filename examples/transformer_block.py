"""A causal transformer block as one fused program, which serves every batch size and length."""

import numpy as np

import kiln

WIDTH, HEADS = 256, 4
random = np.random.default_rng(0)


def weights(inputs: int, outputs: int) -> np.ndarray:
    return random.standard_normal((inputs, outputs), np.float32) * inputs**-0.5


# The function below captures these, so they become constants, packed for the CPU when it is traced.
to_qkv, from_heads = weights(WIDTH, 3 * WIDTH), weights(WIDTH, WIDTH)
up, down = weights(WIDTH, 4 * WIDTH), weights(4 * WIDTH, WIDTH)


@kiln.jit
def block(x: kiln.Value) -> kiln.Value:
    batch, length, _ = x.shape
    q, k, v = (kiln.layer_norm(x) @ to_qkv).reshape(batch, length, 3, HEADS, WIDTH // HEADS).transpose(2, 0, 3, 1, 4)
    heads = kiln.attention(q, k, v, causal=True)
    x = x + heads.swapaxes(1, 2).reshape(batch, length, WIDTH) @ from_heads
    return x + kiln.gelu(kiln.layer_norm(x) @ up) @ down


if __name__ == "__main__":
    tokens = random.standard_normal((1, 64, WIDTH), np.float32)
    whole = block(tokens)
    for length in (5, 17, 40):  # A position depends only on those before it.
        np.testing.assert_allclose(block(tokens[:, :length]), whole[:, :length], atol=1e-4)
    print(f"{block.cache_size()} programs served 4 lengths. The steps:")
    print(*block.explain(tokens), sep="\n")
