# Writes PAGE from SOURCE, whose @NAMES@ stand for PROGRAM's help and for the sample configuration,
# so that no page can fall behind them.

function(as_roff text variable)
  string(REPLACE "\\" "\\e" text "${text}")
  string(REPLACE "-" "\\-" text "${text}")
  string(REPLACE "'" "\\(aq" text "${text}")
  string(REPLACE "\n." "\n\\&." text "${text}")
  set(${variable} ".nf\n${text}.fi" PARENT_SCOPE)
endfunction()

execute_process(COMMAND ${PROGRAM} --help OUTPUT_VARIABLE help COMMAND_ERROR_IS_FATAL ANY)
as_roff("${help}" HELP)

set(COMMANDS "")
string(REGEX MATCH "\nCommands:(\n  [^\n]*)*" summaries "${help}")
string(REGEX MATCHALL "\n  [a-z]+" commands "${summaries}")
list(TRANSFORM commands STRIP)
foreach(command IN LISTS commands)
  execute_process(COMMAND ${PROGRAM} help ${command} OUTPUT_VARIABLE help)
  as_roff("${help}" help)
  string(APPEND COMMANDS ".SS ${command}\n${help}\n")
endforeach()

file(READ ${CMAKE_CURRENT_LIST_DIR}/../../configs/gpud.ini sample)
as_roff("${sample}" SAMPLE)

configure_file(${SOURCE} ${PAGE} @ONLY)
