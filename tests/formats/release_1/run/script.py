import sys
print('the script got', sys.argv[1:])
sys.exit(3)
