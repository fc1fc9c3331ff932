/*
 * A user directory for the C library, as libnss_standin.so.2. It has one user, carol.
 * The first word of /run/directory makes it "slow", "hung", "failing" or "empty".
 * With "nameless" it finds her only by her uid.
 */
#include <errno.h>
#include <nss.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { CAROL = 70001 };

static int is(const char *state)
{
	char word[16] = "";
	FILE *file = fopen("/run/directory", "re");

	if (file) {
		if (fscanf(file, "%15s", word) != 1)
			word[0] = '\0';
		fclose(file);
	}
	return strcmp(word, state) == 0;
}

static enum nss_status answer(int is_carol, struct passwd *entry, int *error)
{
	if (is("slow"))
		usleep(1100000);
	while (is("hung"))
		usleep(50000);
	if (is("failing")) {
		*error = EAGAIN;
		return NSS_STATUS_TRYAGAIN;
	}
	if (!is_carol || is("empty"))
		return NSS_STATUS_NOTFOUND;
	*entry = (struct passwd){ "carol", "*", CAROL, CAROL, "", "/", "/bin/sh" };
	return NSS_STATUS_SUCCESS;
}

enum nss_status _nss_standin_getpwnam_r(const char *name, struct passwd *entry, char *room,
					size_t size, int *error)
{
	(void)room, (void)size;
	return answer(strcmp(name, "carol") == 0 && !is("nameless"), entry, error);
}

enum nss_status _nss_standin_getpwuid_r(uid_t uid, struct passwd *entry, char *room, size_t size,
					int *error)
{
	(void)room, (void)size;
	return answer(uid == CAROL, entry, error);
}
