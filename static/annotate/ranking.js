// A ranking in the making is a list of tiers, best first. A tier lists the responses that tie there.
// Every function returns a new list, so that undo only has to remember the old one.

const excludeItem = (tiers, item) => tiers.map((tier) => tier.filter((other) => other !== item));
const dropEmptyTiers = (tiers) => tiers.filter((tier) => tier.length);

export const getRank = (tiers, item) => tiers.findIndex((tier) => tier.includes(item));

export const listUnranked = (tiers, size) => [...Array(size).keys()].filter((item) => getRank(tiers, item) < 0);

/** The tiers as shown and saved: when only one response is left, it is last. */
export function completeRanking(tiers, size) {
  const unranked = listUnranked(tiers, size);
  return tiers.length && unranked.length === 1 ? [...tiers, unranked] : tiers;
}

export const remove = (tiers, item) => dropEmptyTiers(excludeItem(tiers, item));

/** Give `item` a tier of its own, before the tier at `place`. */
export function insert(tiers, item, rank) {
  const next = excludeItem(tiers, item);
  next.splice(rank, 0, [item]);
  return dropEmptyTiers(next);
}

/** Tie `item` with the tier at `place`. */
export const join = (tiers, item, rank) =>
  dropEmptyTiers(excludeItem(tiers, item).map((tier, index) => (index === rank ? [...tier, item] : tier)));

/** Give `item` the next place, or take its place away. */
export const toggle = (tiers, item) => (getRank(tiers, item) < 0 ? [...tiers, [item]] : remove(tiers, item));

/** Tie `item` with the tier above its own, which is the last one while it has none. */
export function tie(tiers, item) {
  const rank = getRank(tiers, item);
  if (rank >= 0) return rank ? join(tiers, item, rank - 1) : tiers;
  return tiers.length ? join(tiers, item, tiers.length - 1) : [[item]];
}

export const tieRest = (tiers, size) => dropEmptyTiers([...tiers, listUnranked(tiers, size)]);

/** One rank per response, or null while some have no place. */
export function toRanks(tiers, size) {
  const all = completeRanking(tiers, size);
  return listUnranked(all, size).length ? null : [...Array(size).keys()].map((item) => getRank(all, item));
}

export const fromRanks = (ranks) =>
  dropEmptyTiers(ranks.map((_, rank) => [...ranks.keys()].filter((item) => ranks[item] === rank)));

export const formatOrdinal = (rank) => ["1st", "2nd", "3rd"][rank] ?? `${rank + 1}th`;
