/*
 * HTCondor evicts a Docker job with one `docker kill`. A job that still waits for its GPUs has no
 * container, and would start afterwards. So the wrapper of that call tells the waiting one.
 */
#ifndef GPUFENCE_EVICTION_H
#define GPUFENCE_EVICTION_H

void stop_asking_if_evicted(void);
void pass_eviction_on(void);

#endif
