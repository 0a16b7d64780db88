// A project's criteria: one cell for each response and criterion, in reading order. Ratings are {name: [per response]}.

export const listCells = (card) => card.responses.flatMap((_, item) => card.criteria.map((criterion) => ({ item, criterion })));

/** A rating that the criterion no longer offers counts as none. */
export function getRating(ratings, { item, criterion }) {
  const rating = ratings[criterion.name]?.[item];
  return criterion.options.includes(rating) ? rating : null;
}

/** The index of the first cell without a rating, or -1. */
export const findFirstUnrated = (card, ratings) => listCells(card).findIndex((cell) => getRating(ratings, cell) === null);

/** The ratings of this card's criteria alone, with `rating` in the cell `changed` if one is given. */
export function setRating(card, ratings, changed, rating) {
  const buildColumn = (criterion) =>
    card.responses.map((_, item) =>
      item === changed?.item && criterion === changed.criterion ? rating : getRating(ratings, { item, criterion }),
    );
  return Object.fromEntries(card.criteria.map((criterion) => [criterion.name, buildColumn(criterion)]));
}
