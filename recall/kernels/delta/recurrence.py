"""The gated delta rule and KDA as a `Recurrence`, on any of their back ends.

What a token writes depends on the state, so the gradient across the end of an exact prompt has no closed form.
Every back end therefore takes and returns a *link*: zeros [batch, H, live, P] that stand for the carry in
autograd's graph, and through which its gradient passes from one call to the call before.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from recall.kernels.interface import Inputs, Scan, Scanned
from recall.state.noise import Noise
from recall.state.packing import State
from recall.state.window import rounded_decay, rounded_key


@dataclass(frozen=True)
class DeltaRecurrence:
    backend: Callable[[Inputs, State, Noise | None, Tensor | None], tuple[Scanned, Tensor]]  # as `reference.scan`

    def scan(self, inputs: Inputs, state: State, noise: Noise | None) -> Scanned:
        return self._linked(inputs, state, noise, None)

    def prompt(self, inputs: Inputs, state: State) -> tuple[Scanned, Scan]:
        scanned, link = self.backend(inputs, state, None, None)

        def after(later: Inputs, rounded: State, noise: Noise | None) -> Scanned:
            return self._linked(later, rounded, noise, link[:, :, : rounded.format.live(state.shape[3])])

        return scanned, after

    def _linked(self, inputs: Inputs, state: State, noise: Noise | None, link: Tensor | None) -> Scanned:
        if state.format.window:  # the back end rounds u
            v, decay, beta, write, *others = inputs
            inputs = (v, rounded_decay(decay), beta, rounded_key(write), *others)
        return self.backend(inputs, state, noise, link)[0]
