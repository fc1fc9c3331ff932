#ifndef GPUFENCE_CRON_H
#define GPUFENCE_CRON_H

#define CRON_OPTION "--startd-cron"

_Noreturn void run_cron(void);

#endif
