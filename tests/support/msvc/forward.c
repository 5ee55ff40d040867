// A Windows program that has the Linux program C:\requests\script do its work.
// Wine can start such a program but not wait for it, so the two exchange files.
#include <stdio.h>
#include <stdlib.h>
#include <wchar.h>
#include <windows.h>

static void put(FILE* file, const wchar_t* text) { fwrite(text, 2, wcslen(text) + 1, file); }

int wmain(int count, wchar_t** arguments) {
  wchar_t text[4096], request[MAX_PATH], answer[MAX_PATH];
  GetTempFileNameW(L"C:\\requests", L"r", 0, request);
  FILE* file = _wfopen(request, L"wb");
  GetModuleFileNameW(NULL, text, 4096);
  put(file, text);
  put(file, _wgetcwd(text, 4096));
  put(file, _wgetenv(L"INCLUDE") ?: L"");
  put(file, _wgetenv(L"LIB") ?: L"");
  for (int i = 1; i < count; ++i) put(file, arguments[i]);
  fclose(file);

  STARTUPINFOW start = {sizeof start};
  PROCESS_INFORMATION process;
  swprintf(text, 4096, L"script %ls", wcsrchr(request, '\\') + 1);
  if (!CreateProcessW(L"C:\\requests\\script", text, 0, 0, 0, 0, 0, 0, &start, &process)) return 99;

  // The answer is a byte with the status, and then the output.
  swprintf(answer, MAX_PATH, L"%ls.answer", request);
  for (int waits = 0; !(file = _wfopen(answer, L"rb")); ++waits) {
    if (waits == 6000) return 98;
    Sleep(50);
  }
  int status = fgetc(file);
  for (int byte; (byte = fgetc(file)) != EOF;) putchar(byte);
  return status;
}
