# Writes OUTPUT, a C file that holds the name and the text of each file in FOLDER.
file(GLOB names RELATIVE ${FOLDER} ${FOLDER}/*)
list(LENGTH names count)
foreach(name ${names})
  file(READ ${FOLDER}/${name} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped ${hex})
  string(APPEND name_list "    \"${name}\",\n")
  string(APPEND text_list "    \"${escaped}\",\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"backend/cuda/cubin.h\"
const int kernel_file_count = ${count};
const char *const kernel_file_names[] = {\n${name_list}};
const char *const kernel_file_texts[] = {\n${text_list}};
")
