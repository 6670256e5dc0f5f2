/* The CPU quota of a container, as `cpu_quotas` in threads.py finds it. It avoids `scanf` and
   `strtol`, which a new glibc links under names that older ones and musl lack. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PATH_BYTES = 4096, NO_QUOTA = 1 << 30 };

static FILE *open_in(const char *folder, const char *name) {
  char path[PATH_BYTES];
  return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_BYTES ? fopen(path, "re") : 0;
}

/* A word of a file, or 0 if that is no number: no limit is "max" in version 2, and -1 in 1. */
static int64_t number_in(const char *folder, const char *name, int word) {
  char line[64] = "", *rest = line, *digit = 0;
  FILE *const file = open_in(folder, name);
  if (!file) return 0;
  if (!fgets(line, sizeof line, file)) rest = 0;
  fclose(file);
  while (word-- >= 0) digit = strsep(&rest, " \n");
  int64_t number = 0;
  for (; digit && *digit; number = 10 * number + *digit++ - '0')
    if (*digit < '0' || *digit > '9' || number > INT64_MAX / 100) return 0;
  return number;
}

static int64_t quota_of(const char *group) {
  int64_t quota = number_in(group, "cpu.max", 0), period = number_in(group, "cpu.max", 1);
  if (!period) {
    quota = number_in(group, "cpu.cfs_quota_us", 0);
    period = number_in(group, "cpu.cfs_period_us", 0);
  }
  return quota && period ? quota / period : NO_QUOTA;
}

static int lists_cpu(char *names) {
  for (const char *name; (name = strsep(&names, ",\n"));)
    if (!strcmp(name, "cpu")) return 1;
  return 0;
}

/* The list of mounts has a space as \040. */
static char *unescaped(char *field) {
  char *to = field;
  for (const char *from = field; *from; from++) {
    const int is_octal = *from == '\\' && strspn(from + 1, "01234567") >= 3;
    *to++ = is_octal ? (char)((from[1] & 7) << 6 | (from[2] & 7) << 3 | (from[3] & 7)) : *from;
    from += 3 * is_octal;
  }
  *to = 0;
  return field;
}

/* Of a group and those above it. A container often mounts only its own part of the hierarchy. */
static int64_t least_quota(const char *member, const char *root, const char *mount) {
  const size_t length = strcmp(root, "/") ? strlen(root) : 0;
  const int is_below = !strncmp(member, root, length) && member[length] == '/';
  const char *const below = is_below ? member + length : "";
  char group[PATH_BYTES];
  if (snprintf(group, sizeof group, "%s%s", mount, below) >= PATH_BYTES) return NO_QUOTA;
  int64_t least = quota_of(group);
  for (char *slash; (slash = strrchr(group + strlen(mount), '/'));) {
    *slash = 0;
    const int64_t quota = quota_of(group);
    if (quota < least) least = quota;
  }
  return least;
}

static int64_t quota_in_mounts(const char *process, const char *member, int version) {
  FILE *const mounts = open_in(process, "mountinfo");
  int64_t least = NO_QUOTA;
  char *line = 0;
  for (size_t room = 0; mounts && getline(&line, &room, mounts) > 0;) {
    char *rest = line, *fields[5], *options = strstr(line, " - ");
    if (!options) continue;
    options += 3;
    const char *const kind = strsep(&options, " ");
    strsep(&options, " "); /* the source */
    if (version == 2 ? strcmp(kind, "cgroup2") : strcmp(kind, "cgroup") || !lists_cpu(options))
      continue;
    for (int n = 0; n < 5; n++) fields[n] = strsep(&rest, " ");
    if (!fields[4]) continue;
    const int64_t quota = least_quota(member, unescaped(fields[3]), unescaped(fields[4]));
    if (quota < least) least = quota;
  }
  free(line);
  if (mounts) fclose(mounts);
  return least;
}

/* In whole CPUs, rounded down, for a process whose folder in /proc this is. */
static int cpu_quota(const char *process) {
  FILE *const groups = open_in(process, "cgroup");
  int64_t least = NO_QUOTA;
  char *line = 0;
  for (size_t room = 0; groups && getline(&line, &room, groups) > 0;) {
    char *rest = line;
    strsep(&rest, ":");
    char *const controllers = strsep(&rest, ":");
    if (!rest) continue;
    const int version = *controllers ? 1 : 2;
    if (version == 1 && !lists_cpu(controllers)) continue;
    const int64_t quota = quota_in_mounts(process, strsep(&rest, "\n"), version);
    if (quota < least) least = quota;
  }
  free(line);
  if (groups) fclose(groups);
  return (int)least;
}
