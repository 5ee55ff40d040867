// This header was empty for years before torch removed it.
