/* Reads and changes the options of `docker create` and `docker exec`. */
#ifndef GPUFENCE_OPTIONS_H
#define GPUFENCE_OPTIONS_H

/*
 * Each takes the words after the command's name, up to a NULL, and looks only at those before the
 * image or the container. The rest is the job's own command line.
 */

/* The value of the last such option that begins with the prefix, without it; NULL if none does. */
char *find_option(char **words, const char *name, const char *prefix);

/*
 * Removes the options that "--NAME=VALUE" would replace. For --env those are the ones that set the
 * same variable, and for --device and --volume, which add up, there are none.
 */
void remove_replaced(char **words, const char *option);

#endif
