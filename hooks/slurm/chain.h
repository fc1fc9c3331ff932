/* Looks for gpufence's comments in slurm.conf. gpufence_hooks/slurm/conf.py reads them in full. */
#ifndef GPUFENCE_CHAIN_H
#define GPUFENCE_CHAIN_H

#include <stdbool.h>

/* False only if it is sure that the hook has no script of the site's to run or to unpack. */
bool may_chain(const char *conf, const char *key);

#endif
