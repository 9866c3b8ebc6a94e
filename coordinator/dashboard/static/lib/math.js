export const sum = (items, value = (item) => item) => items.reduce((total, item) => total + value(item), 0);
