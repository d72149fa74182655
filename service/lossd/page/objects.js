// Objects as maps.

export const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value, name)]));

export const filterValues = (object, keep) =>
  Object.fromEntries(Object.entries(object).filter(([name, value]) => keep(value, name)));

export const defined = (object) => filterValues(object, (value) => value !== undefined);

/** Keyed by paths in a request, such as `inputs.target`. */
export const under = (section, object) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [`${section}.${name}`, value]));
