/* A libdrmaa that misbehaves as STUB_FAULT says. It submits by running STUB_SUBMIT, if set. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int submitted, listed;
static char command[4096];

static int fault(const char *name) {
    const char *chosen = getenv("STUB_FAULT");
    return chosen && !strcmp(chosen, name);
}

static int say(char *buffer, size_t size, const char *text, int code) {
    snprintf(buffer, size, "%s", text);
    return code;
}

int drmaa_get_DRM_system(char *out, size_t size) { return say(out, size, "Stub", 0); }
int drmaa_get_DRMAA_implementation(char *out, size_t size) { return say(out, size, "Stub", 0); }
int drmaa_get_contact(char *out, size_t size) { return say(out, size, "", 0); }

int drmaa_init(const char *contact, char *error, size_t size) {
    if (fault("crash-on-init")) raise(SIGSEGV);
    while (fault("hang-on-init")) pause();
    if (fault("no-event-client")) return say(error, size, "cannot register event client", 2);
    return 0;
}

int drmaa_get_attribute_names(void **names) { return listed = 0; }

int drmaa_get_next_attr_name(void *names, char *out, size_t size) {
    if (listed++ || fault("no-native")) return 25;
    return say(out, size, "drmaa_native_specification", 0);
}

int drmaa_set_attribute(void *template, const char *name, const char *value) {
    if (!strcmp(name, "drmaa_remote_command") && getenv("STUB_SUBMIT"))
        snprintf(command, sizeof command, "%s %s", getenv("STUB_SUBMIT"), value);
    return 0;
}

int drmaa_run_job(char *id, size_t id_size, void *template, char *error, size_t size) {
    if (*command && system(command)) return say(error, size, "STUB_SUBMIT failed", 1);
    if (fault("abort-on-submit") || (fault("abort-on-third") && submitted == 2)) abort();
    while (fault("hang-on-submit")) pause();
    if (fault("refuse-third") && submitted == 2) return say(error, size, "that is enough", 17);
    if (fault("empty-id")) return say(id, id_size, "", 0);
    snprintf(id, id_size, "stub%d", ++submitted);
    return 0;
}

int drmaa_job_ps(const char *id, int *state, char *error, size_t size) {
    return say(error, size, "no such job", 18);
}

#define NOTHING(name) int drmaa_##name(void) { return 0; }
NOTHING(exit) NOTHING(control) NOTHING(synchronize) NOTHING(wait) NOTHING(version)
NOTHING(allocate_job_template) NOTHING(delete_job_template) NOTHING(run_bulk_jobs)
NOTHING(get_attribute) NOTHING(set_vector_attribute) NOTHING(get_vector_attribute)
NOTHING(get_vector_attribute_names) NOTHING(get_next_attr_value) NOTHING(get_next_job_id)
NOTHING(get_num_attr_names) NOTHING(get_num_attr_values) NOTHING(get_num_job_ids)
NOTHING(release_attr_names) NOTHING(release_attr_values) NOTHING(release_job_ids)
NOTHING(wifexited) NOTHING(wexitstatus) NOTHING(wifsignaled) NOTHING(wtermsig)
NOTHING(wcoredump) NOTHING(wifaborted) NOTHING(strerror)
