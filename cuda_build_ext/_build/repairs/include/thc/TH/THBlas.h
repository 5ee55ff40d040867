#include "TH.h"  // the repair th-blas adds the functions, for a source that calls them
