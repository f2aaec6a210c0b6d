"""Toy heads on which an optimizer's guards and floor could change what is learned."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def _trained(tx, weights, gradient, steps):
    """A (d, V) head's weights after each step."""

    def step(carry, count):
        update, state = tx.update({"kernel": gradient(carry[0], count)}, carry[1])
        return (weights := carry[0] + update["kernel"], state), weights

    return jax.lax.scan(step, (weights, tx.init({"kernel": weights})), jnp.arange(steps))[1]


def learned_share(tx, every, usual_tokens, rare_tokens, mean, steps=3000):
    """One batch in `every` has another length, and tokens of its own. What share do those get?"""
    hidden = 1 + jax.random.normal(jax.random.key(0), (16, 8))
    longest = max(usual_tokens, rare_tokens)

    def gradient(weights, count):
        is_rare = (count + 1) % every == 0
        length = jnp.where(is_rare, rare_tokens, usual_tokens)
        pairs = jax.random.randint(jax.random.key(count), (longest,), 0, 16 * 64)
        seen = jnp.zeros((16, 128)).at[pairs // 64, pairs % 64 + 64 * is_rare]
        seen = seen.add(jnp.arange(longest) < length) / (length if mean else 1)
        return jax.grad(lambda x: -jnp.vdot(seen, jax.nn.log_softmax(hidden @ x)))(weights)

    weights = _trained(tx, jnp.zeros((8, 128)), gradient, steps)[-400:]
    return float(jax.nn.softmax(hidden @ weights)[..., 64:].sum(-1).mean())


def _zipf_head(tokens):
    """Hidden states with a constant feature, a head that gives them a Zipf law, and noise."""
    rng = np.random.default_rng(0)
    hidden, head = rng.normal(size=(32, 16)), 0.3 * rng.normal(size=(16, tokens))
    hidden[:, 0], head[0] = 3, -1.3 / 3 * np.log(1 + np.arange(tokens))
    return map(np.float32, (hidden, head, 0.15 * rng.normal(size=head.shape)))


def tail_error(tx, temperature=1, steps=300, tokens=1024, slope=1, scale=1):
    """The RMS error of the rarer half's log-probabilities, after distilling from a teacher.

    The student starts at `scale` times the teacher plus noise, with `slope` on its Zipf exponent.
    """
    hidden, teacher, noise = _zipf_head(tokens)
    student = scale * jnp.asarray(teacher + noise).at[0].multiply(slope)

    def log_p(weights):
        return jax.nn.log_softmax(hidden @ weights / temperature)

    gradient = jax.grad(lambda x, _: -jnp.vdot(jnp.exp(log_p(teacher)), log_p(x)) / len(hidden))
    errors = log_p(_trained(tx, student, gradient, steps)[-1]) - log_p(teacher)
    return float(jnp.sqrt(jnp.mean(errors[:, tokens // 2 :] ** 2)))


def fall_of_absent_tokens(tx, smoothing=0.0):
    """How far the next tokens' logits fall, after training on the 32 commonest alone."""
    hidden, head, _ = _zipf_head(4096)

    def loss(weights, count):
        targets = jax.random.randint(jax.random.key(count), (32,), 0, 32)
        labels = (1 - smoothing) * jax.nn.one_hot(targets, 4096) + smoothing / 4096
        return -jnp.vdot(labels, jax.nn.log_softmax(hidden @ weights))

    change = hidden @ (_trained(tx, jnp.asarray(head), jax.grad(loss), 100)[-1] - head)
    return float(-change[:, 32:256].mean())


def loss_of_new_tokens(tx, steps=100):
    """Sixteen tokens start as unlikely as the rarest, and then are a quarter of the text."""
    hidden, head, _ = _zipf_head(4096)
    old = jax.nn.log_softmax(hidden @ head)

    def loss(weights, count):
        keys = jax.random.split(jax.random.key(count))
        targets = jax.random.categorical(keys[0], old)
        targets = targets.at[:8].set(jax.random.randint(keys[1], (8,), 4080, 4096))
        shuffled = jax.random.permutation(keys[1], targets)
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ weights, shuffled).mean()

    weights = _trained(tx, jnp.asarray(head), jax.grad(loss), steps)[-1]
    return float(-jax.nn.log_softmax(hidden @ weights)[:, 4080:].mean())


def _excess_loss(tx, objective, steps):
    """The KL from a true head to one that starts near it, after training on `objective`.

    That takes the logits, a sampled token for each of the contexts, and a random key.
    """
    hidden, truth, noise = _zipf_head(1024)
    hidden, log_p = np.tile(hidden, (4, 1)), jax.nn.log_softmax

    def loss(weights, count):
        first, second = jax.random.split(jax.random.key(count))
        return objective(hidden @ weights, jax.random.categorical(first, hidden @ truth), second)

    weights = _trained(tx, jnp.asarray(truth + 2 * noise), jax.grad(loss), steps)[-1]
    return float(
        optax.losses.kl_divergence_with_log_targets(
            *map(log_p, hidden @ jnp.stack([weights, truth]))
        ).mean()
    )


def with_label_smoothing(tx, steps=600):
    def objective(logits, targets, _):
        labels = optax.smooth_labels(jax.nn.one_hot(targets, logits.shape[1]), 0.1)
        return optax.softmax_cross_entropy(logits, labels).mean()

    return _excess_loss(tx, objective, steps)


def with_a_sampled_softmax(tx, steps=600):
    """Only the targets and a random eighth of the other tokens get a gradient."""

    def objective(logits, targets, key):
        sampled = jax.random.bernoulli(key, 1 / 8, logits.shape[1:])
        is_target = jax.nn.one_hot(targets, logits.shape[1], dtype=bool)
        kept = jnp.where(is_target, logits, jnp.where(sampled, logits + np.log(8), -1e9))
        return optax.softmax_cross_entropy_with_integer_labels(kept, targets).mean()

    return _excess_loss(tx, objective, steps)


def by_policy_gradient(tx, steps=600):
    """The expected reward and the entropy after REINFORCE with a group's mean as its baseline."""
    hidden, head, _ = _zipf_head(1024)
    rewards = jnp.asarray(hidden @ np.random.default_rng(1).normal(size=head.shape) > 4, "float32")

    def loss(weights, count):
        log_p = jax.nn.log_softmax(hidden @ weights)
        actions = jax.random.categorical(jax.random.key(count), log_p, shape=(8, len(hidden))).T
        reward, chosen = (jnp.take_along_axis(x, actions, 1) for x in (rewards, log_p))
        return -jnp.mean((reward - reward.mean(1, keepdims=True)) * chosen)

    p = jax.nn.softmax(hidden @ _trained(tx, jnp.asarray(head), jax.grad(loss), steps)[-1])
    return float((p * rewards).sum(1).mean()), float(jax.scipy.special.entr(p).sum(1).mean())
