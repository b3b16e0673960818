"""The values that everything else is made of: element types, shapes, arrays' layouts, errors, `Target` and `Config`."""
