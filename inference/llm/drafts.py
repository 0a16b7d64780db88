"""Drafts for speculative decoding by prompt lookup: what followed the last few tokens earlier in the conversation."""

ORDERS = (6, 3, 2, 1)
MAX_DRAFT_TOKENS = 12
_PRIOR = {6: 0.6, 3: 0.35, 2: 0.2, 1: 0.1}  # the acceptance rate after a match of each length, at first
_LEARNING_RATE = 0.12


class Drafter:
    """Every proposal is compared with the token that comes, tried or not, so it knows when drafting would pay."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # grows
        self._text = ""  # the tokens as characters, which `str.rfind` searches faster than an index could be built
        self._acceptance = dict(_PRIOR)

    def predict_tokens(self, threshold: float) -> list[int]:
        """Next tokens, for as long as the chance that all of them are right stays above `threshold`."""
        if max(self._acceptance.values()) < threshold:
            return []
        matched, position = self._find()
        draft, probability = [], 1.0
        for token in self._tokens[position : position + MAX_DRAFT_TOKENS] if matched else ():
            probability *= self._acceptance[next(order for order in ORDERS if order <= matched)]
            if probability < threshold:
                break
            draft.append(token)
            matched += 1
        return draft

    def record_token(self, token: int) -> None:
        """Called with each new token, before it is appended."""
        matched, position = self._find()
        if matched:
            accepted = self._tokens[position] == token
            self._acceptance[matched] += _LEARNING_RATE * (accepted - self._acceptance[matched])

    def _find(self) -> tuple[int, int]:
        """The longest ending of one of the `ORDERS` that came before, and the position that last followed it."""
        text = self._text = self._text + "".join(map(chr, self._tokens[len(self._text) :]))
        for order in ORDERS:
            if order < len(text) and (start := text.rfind(text[-order:], 0, -1)) >= 0:
                return order, start + order
        return 0, 0
