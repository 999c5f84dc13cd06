// The functions of libcurl that dshost calls, for the linker alone. Debian's libcurl gives them the
// symbol version CURL_OPENSSL_4, and Red Hat's gives them none. A call without a version suits
// both.
//
// Add only functions that libcurl 7.75 has.

void curl_easy_cleanup(void) {}
void curl_easy_escape(void) {}
void curl_easy_getinfo(void) {}
void curl_easy_init(void) {}
void curl_easy_perform(void) {}
void curl_easy_reset(void) {}
void curl_easy_setopt(void) {}
void curl_easy_strerror(void) {}
void curl_free(void) {}
void curl_slist_append(void) {}
void curl_slist_free_all(void) {}
void curl_url(void) {}
void curl_url_cleanup(void) {}
void curl_url_get(void) {}
void curl_url_set(void) {}
