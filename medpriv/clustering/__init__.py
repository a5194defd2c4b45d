"""Label clustering: telling a client's style from its errors."""
